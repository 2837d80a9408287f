#pragma once

#include <cstddef>
#include <cstdint>

// libFuzzer's entry point. The bytes are read as packets from a stranger, and as the bits to flip
// in a valid token and in a true handshake. It throws std::logic_error if a reader breaks a
// promise.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
