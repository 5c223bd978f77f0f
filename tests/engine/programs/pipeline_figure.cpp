// How much faster several devices read a prompt than one, if a layer takes a fixed time and nothing else does.

#include <fmt/core.h>

#include <thread>

#include "engine/event_stream.h"
#include "engine/wrapped_device.h"
#include "formats/model_file.h"

int main() {
    using namespace quern;
    const auto sleep = [](double layers) {
        std::this_thread::sleep_for(layers * std::chrono::milliseconds(10));
        return layers == 0;
    };
    double alone = 0;
    for (const char* devices : {"CPU", "CPU,CPU", "CPU,CPU,CPU,CPU"}) {
        Engine engine(ModelFile::open(std::string("tests/fixtures/tiny-qwen35-q4_0.gguf")),
                      {.device = devices,
                       .context = 8256,
                       .prompt_rows = 512,
                       .speculation = SpeculationSettings::none(),
                       .split = {.wrap = test::meddle({sleep})}});
        EventStream stream(engine, {.prompt = std::vector<int32_t>(8192), .max_tokens = 0});
        Event event;
        while (!std::holds_alternative<Finish>(event)) event = stream.next();
        const double seconds = std::get<Finish>(event).timings.prompt_seconds;
        if (alone == 0) alone = seconds;
        fmt::print("{}: {:.2f} times one device\n", devices, alone / seconds);
    }
}
