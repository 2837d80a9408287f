#pragma once

#include <cstddef>
#include <cstdint>

// libFuzzer's entry point. The bytes are read as a packet, and as the bits to flip in a valid
// token. It throws std::logic_error if either reader breaks a promise.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
