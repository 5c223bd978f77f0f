#pragma once

#include "doctor/patience.h"
#include "doctor/rig.h"

namespace quern::doctor {

/// The relative error of a rotated row that is rounded to bytes with one scale.
double after_rounding_to_bytes();

/// As after_roundings, for so many products in int8 with one scale for each row.
double after_int8_products(int count);

/// Long enough a prompt for every back end to multiply in int8.
std::vector<Check> int8_checks();

/// Runs those in a child process, once for each driver, build and choice of kernels. Throws an Error if one fails.
void require_right_int8_kernels(const DeviceInfo& device, const DeviceOptions& options, const Patience& patience);

}  // namespace quern::doctor
