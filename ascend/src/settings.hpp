// The environment. It is read whenever a device or a communicator is set up.
#pragma once

#include <optional>
#include <string>

#include "backend.hpp"

namespace shoal::ascend {

// An empty variable counts as unset.
std::optional<std::string> variable(const char* name);

Backend& chosen_backend();
int device_count();
// How long a wait may last.
Seconds execution_timeout();

// What HCCL's variables ask for, less what SHOAL_ variables overrule. `deterministic` is the
// communicator's own setting, if it has one.
Options hccl_options(std::optional<bool> deterministic = std::nullopt);
// For where neither a communicator nor the environment says.
void set_deterministic(bool deterministic);
// The name of the variable that chooses the interfaces.
const char* interface_variable();

}  // namespace shoal::ascend
