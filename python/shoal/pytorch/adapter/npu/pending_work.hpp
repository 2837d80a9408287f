// The asynchronous collectives on npu tensors: the only work that outlasts its call.
#pragma once

#include "../work_state.hpp"

namespace shoal::pytorch::npu {

// Does nothing unless the tensors are on an npu.
void add_pending_work(const StatePointer& state, at::TensorList inputs, at::TensorList results);
// These two wait, with or without the GIL. The first throws an operation's error.
void finish_work_on(c10::DeviceIndex device);
void finish_work_using(const c10::Storage& storage);

}  // namespace shoal::pytorch::npu
