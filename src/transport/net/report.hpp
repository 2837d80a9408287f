// A post's way to another host, where a private copy stands in for it.
#pragma once

#include "transport/net/frame.hpp"
#include "transport/shm/control_block.hpp"

namespace shoal::detail {

Report report_of(const ControlBlock& control_block);
void update(ControlBlock& copy, const Report& report);

}  // namespace shoal::detail
