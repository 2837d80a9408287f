// The fuzz target of the rank table reader, which the seeded tests also call.
#pragma once

#include <cstddef>
#include <cstdint>

// libFuzzer's entry point. It throws std::logic_error if the reader breaks a promise.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
