#pragma once

#include <array>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "device/device.h"

namespace quern::doctor {

/// What is remembered of one device, in `~/.cache/quern/devices`. docs/backends.md gives the format.
class VerdictFile {
public:
    /// Of a file for another driver or build, only the list of faulty kernels still holds. One that is damaged, or of
    /// another version, only costs new trials.
    explicit VerdictFile(const DeviceInfo& device);

    /// False if this device has never been checked, under any driver or build.
    bool exists() const;
    void forget_verdicts();
    /// These kernels gave a wrong answer, crashed or hung.
    void note_faulty(KernelFamily family, KernelLevel level);
    /// A failure is a warning.
    void save() const;

    Json contents;

private:
    DeviceInfo device_;
};

/// A release's correction of a kernel whose wrong results may lie in cached prompts.
struct Correction {
    /// As in its devices' names, such as "Vulkan". Empty for the CPU, and for code that every back end runs.
    std::string_view backend;
    /// It is stored, so it never changes.
    std::string_view name;
};

/// Add one with each such correction, and remove none. A change of speed or of rounding is none.
inline constexpr std::array<Correction, 0> corrections{};

/// Names the kernels that may have written wrong prompts on this machine: those that a check has refused, and those of
/// `corrected` whose back end has been used.
std::vector<std::string> faulty_kernels(std::span<const Correction> corrected = corrections);

}  // namespace quern::doctor
