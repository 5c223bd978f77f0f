#pragma once

#include "app/choices.h"

namespace quern::server {

/// A model with its settings, and where those came from.
struct Launch {
    Settings settings;
    Choices choices;
    std::string preset;
};

/// Listens, loads `first` if it names a model, and serves until SIGINT or SIGTERM. Later models start from `settings`,
/// of which `given` came from flags.
void serve(const Settings& settings, const Choices& given, const Launch& first);

}  // namespace quern::server
