// Settings from the environment, which is read whenever a device or a communicator is set up.
#pragma once

#include <optional>
#include <string>

#include "backend/backend.hpp"

namespace shoal::ascend {

// An empty variable counts as unset.
std::optional<std::string> variable(const char* name);

DeviceBackend& chosen_backend();
int device_count();
// How long a call, or a wait for an unrecorded event, may last.
Seconds execution_timeout();

// The options that HCCL's variables ask for, except where SHOAL_ variables overrule them.
// `deterministic` is the communicator's own setting, if it has one.
Options hccl_options(std::optional<bool> deterministic = std::nullopt);
// Sets the default, for when neither a communicator nor the environment has a setting.
void set_deterministic(bool deterministic);
// The name of the variable that chooses the interfaces.
const char* interface_variable();

}  // namespace shoal::ascend
