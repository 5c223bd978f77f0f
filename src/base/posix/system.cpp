#include "base/system.h"

#include <poll.h>
#include <pwd.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>

#include "base/fail.h"

namespace quern {

void unset_environment_variable(const char* name) {
    ::unsetenv(name);
}

std::string system_description() {
    utsname names{};
    ::uname(&names);
    return fmt::format("{} {} {}", names.sysname, names.release, names.machine);
}

std::string home_folder() {
    if (auto home = environment_variable("HOME")) return *home;
    if (const passwd* account = ::getpwuid(::getuid())) return account->pw_dir;
    fail("cannot find the home folder; set HOME");
}

std::string user_cache_folder() {
    if (auto cache = environment_variable("XDG_CACHE_HOME")) return *cache;
    return home_folder() + "/.cache";
}

std::string user_config_folder() {
    if (auto config = environment_variable("XDG_CONFIG_HOME")) return *config;
    return home_folder() + "/.config";
}

double processor_seconds() {
    return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

bool is_terminal(StandardStream stream) {
    return ::isatty(static_cast<int>(stream)) != 0;
}

void prepare_process() {
    std::signal(SIGXFSZ, SIG_IGN);
}

bool is_closed_by_peer(intptr_t socket) {
    pollfd watched{static_cast<int>(socket), POLLRDHUP, 0};
    return ::poll(&watched, 1, 0) > 0;
}

void raise_open_file_limit() {
    rlimit limit{};
    if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &limit);
}

int32_t usable_threads() {
#ifdef __linux__
    cpu_set_t allowed;
    if (::sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return std::max(1, static_cast<int32_t>(std::thread::hardware_concurrency()));
}

int32_t physical_cores() {
    int32_t cores = usable_threads();
#ifdef __linux__
    cpu_set_t allowed;
    std::set<std::string> distinct;
    for (int cpu = 0; cpu < CPU_SETSIZE && (cpu > 0 || ::sched_getaffinity(0, sizeof allowed, &allowed) == 0); ++cpu) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        std::string siblings;
        std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >> siblings;
        distinct.insert(siblings.empty() ? std::to_string(cpu) : siblings);
    }
    if (!distinct.empty()) cores = static_cast<int32_t>(distinct.size());
    // Threads that wait for each other by spinning lose badly once a quota throttles them.
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
        cores = static_cast<int32_t>(std::clamp<int64_t>(quota / period, 1, cores));
    }
#endif
    return cores;
}

}  // namespace quern
