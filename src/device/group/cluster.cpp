#include "device/group/cluster.h"

#include <future>
#include <thread>

#include "base/dynamic_library.h"
#include "base/files.h"
#include "base/system.h"
#include "device/group/commands.h"
#include "device/group/mpi_table.h"

namespace quern::cluster {
namespace {

using Clock = std::chrono::steady_clock;
using group::Message;

constexpr auto heartbeat_interval = std::chrono::milliseconds(500);
constexpr auto longest_silence = std::chrono::seconds(6);

/// It follows the bytes of a message. An empty message is a heartbeat.
struct Envelope {
    int32_t from = 0;
    int32_t to = 0;
};

/// Carries the mailbox's messages to and from the other ranks, on a separate thread.
class Courier {
public:
    explicit Courier(const MpiTable& mpi) : mpi_(mpi) {
        mailbox->forward = [this](int32_t from, int32_t to, Message& message) {
            const int32_t destination = to == group::leader ? 0 : to;
            if (destination == ranks.rank) return false;
            const Envelope envelope{from, to};
            message.put(std::span(&envelope, 1));
            const std::lock_guard lock(mutex_);
            outgoing_.emplace_back(destination, std::move(message));
            return true;
        };
        std::promise<bool> started;
        thread_ = std::thread([&] {
            const bool running = mpi_.start(&ranks);
            started.set_value(running);
            if (running) work();
        });
        if (started.get_future().get()) return;
        thread_.join();
        fail("MPI could not start");
    }

    ~Courier() {
        stopping_ = true;
        // It may be stuck in a call to a rank that has died.
        if (finished_.get_future().wait_for(longest_silence) != std::future_status::ready) std::_Exit(1);
        thread_.join();
    }

    Ranks ranks;
    std::shared_ptr<group::Mailbox> mailbox = std::make_shared<group::Mailbox>();

private:
    void work() {
        heard_.assign(ranks.size, Clock::now());
        try {
            for (auto last_work = Clock::now(); !stopping_ || send_all() || !in_flight_.empty();) {
                const bool sent = send_all();
                if (receive_one() || sent) last_work = Clock::now();
                watch();
                const bool busy = Clock::now() - last_work < std::chrono::milliseconds(100);
                busy ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::milliseconds(1));
            }
            mpi_.stop();
        } catch (const Error& error) {
            mailbox->break_off(error.what());
        }
        finished_.set_value();
    }

    void send(int32_t destination, Message message) {
        const auto& bytes = in_flight_.emplace_back(std::move(message)).bytes();
        if (!mpi_.send(destination, bytes.data(), static_cast<int32_t>(bytes.size())))
            fail("MPI rank {} cannot be reached", destination);
    }

    bool send_all() {
        std::unique_lock lock(mutex_);
        auto letters = std::exchange(outgoing_, {});
        lock.unlock();
        for (auto& [destination, message] : letters) send(destination, std::move(message));
        int32_t completed = 0;
        if (!mpi_.progress(&completed)) fail("an MPI rank has stopped answering");
        in_flight_.erase(in_flight_.begin(), in_flight_.begin() + completed);
        return !letters.empty();
    }

    bool receive_one() {
        int32_t source = 0;
        int32_t count = 0;
        if (!mpi_.probe(&source, &count)) fail("an MPI rank has stopped answering");
        if (count < 0) return false;
        std::vector<std::byte> bytes(count);
        if (!mpi_.receive(source, bytes.data(), count)) fail("MPI rank {} has stopped answering", source);
        heard_[source] = Clock::now();
        if (count == 0) return false;
        Envelope envelope;
        std::memcpy(&envelope, &bytes[count - sizeof envelope], sizeof envelope);
        bytes.resize(count - sizeof envelope);
        mailbox->send(envelope.from, envelope.to, Message(std::move(bytes)));
        return true;
    }

    /// Rank 0 and each other rank watch one another.
    void watch() {
        if (Clock::now() < next_heartbeat_) return;
        next_heartbeat_ = Clock::now() + heartbeat_interval;
        for (int32_t other = 0; other < ranks.size; ++other) {
            if ((other == 0) == (ranks.rank == 0)) continue;
            if (Clock::now() - heard_[other] > longest_silence) fail("MPI rank {} has stopped answering", other);
            if (!stopping_) send(other, {});
        }
    }

    const MpiTable& mpi_;
    std::mutex mutex_;
    std::vector<std::pair<int32_t, Message>> outgoing_;
    std::deque<Message> in_flight_;
    std::vector<Clock::time_point> heard_;
    Clock::time_point next_heartbeat_;
    std::atomic<bool> stopping_ = false;
    std::promise<void> finished_;
    std::thread thread_;
};

std::unique_ptr<Courier> courier;

}  // namespace

Membership::Membership() {
    // Open MPI's and MPICH's launchers set these.
    constexpr std::array sizes{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"};
    if (std::ranges::all_of(sizes, [](const char* name) { return environment_variable(name).value_or("1") == "1"; }))
        return;
    const std::string path = plugin_path("mpi");
    if (!is_file(path)) fail("there is no {}; install MPI, and configure with -DQUERN_MPI=ON", path);
    courier = std::make_unique<Courier>(*reinterpret_cast<const MpiTable* (*)()>(load_symbol(path, mpi_entry_point))());
    // A child process, such as a device's check, is no rank.
    for (const char* name : sizes) unset_environment_variable(name);
    if (size() > op::max_parts) fail("a model runs on at most {} ranks, not {}", op::max_parts, size());
}

Membership::~Membership() {
    try {
        for (int32_t other = 1; rank() == 0 && other < size(); ++other)
            mailbox()->send(group::leader, other, Message::of(group::Command::quit));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the others will notice the silence
    }
    courier.reset();
}

int32_t size() {
    return courier ? courier->ranks.size : 1;
}

int32_t rank() {
    return courier ? courier->ranks.rank : 0;
}

int32_t local_rank() {
    return courier ? courier->ranks.local : 0;
}

std::shared_ptr<group::Mailbox> mailbox() {
    return courier->mailbox;
}

}  // namespace quern::cluster
