#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace quern {

#ifdef _WIN32
inline constexpr bool on_windows = true;
#else
inline constexpr bool on_windows = false;
#endif

/// An environment variable; an empty one counts as unset.
std::optional<std::string> environment_variable(const char* name);

void unset_environment_variable(const char* name);

/// The operating system, its version and the kind of processor.
std::string system_description();

std::string home_folder();

/// Where programs keep what they can make again: $XDG_CACHE_HOME, or ~/.cache.
std::string user_cache_folder();

/// Where they keep what they cannot: $XDG_CONFIG_HOME, or ~/.config.
std::string user_config_folder();

/// The processor time that this process has used.
double processor_seconds();

enum class StandardStream { input, output, error };
bool is_terminal(StandardStream stream);

/// Whether a screen is plugged into the GPU at this PCI address. Absent where the system does not tell.
std::optional<bool> drives_display(const std::string& bus_address,
                                   const std::string& pci_folder = "/sys/bus/pci/devices");

/// First thing in a program: text is UTF-8 and bytes pass unchanged, and a write past a limit fails like any other.
void prepare_process();

/// Whether the other end of a TCP connection has closed it, even behind unread bytes.
bool is_closed_by_peer(intptr_t socket);

/// To as many as the system lets this process have.
void raise_open_file_limit();

/// The hardware threads that this process may run on.
int32_t usable_threads();
/// The cores that those belong to, but no more than a container's share of processor time.
int32_t physical_cores();

}  // namespace quern
