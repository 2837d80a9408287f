// The device's random numbers. As on the chip, a generator's state is a seed and an offset.
#pragma once

#include <ATen/core/Generator.h>

namespace shoal::pytorch::npu {

at::Generator new_generator(c10::Device device);
const at::Generator& default_generator(c10::Device device);
// Advances an npu generator, and returns a CPU one for a single operator to draw from.
at::Generator next_host_generator(at::Generator generator);

}  // namespace shoal::pytorch::npu
