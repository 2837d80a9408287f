// Describes calls and ranks in words, for errors and for `job_status`.
#pragma once

#include <cstdint>
#include <string>

#include "transport/shm/control_block.hpp"

namespace shoal::detail {

// As "all_reduce #12".
std::string collective_title(Signature signature, std::uint64_t number);
// As "send to rank 2".
std::string transfer_title(Signature signature, int peer);
// As "all_reduce #12 of 1000 x float32 (sum)".
std::string with_arguments(const std::string& title, Signature signature);

// As "is in all_reduce #12 of 1000 x float32 (sum), waiting for rank 2". `block` may be null.
std::string describe_progress(const ControlBlock* block, Liveness liveness);

}  // namespace shoal::detail
