// The fuzz target of the bootstrap's parsers, which the seeded tests also call.
#pragma once

#include <cstddef>
#include <cstdint>

// libFuzzer's entry point. The bytes serve as packets from an outsider, and as the bits to flip in
// valid root info and in a valid handshake. It throws std::logic_error if a parser misbehaves.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);
