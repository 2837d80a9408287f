#include "pending_work.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "../process_local.hpp"
#include "device.hpp"

namespace shoal::pytorch::npu {
namespace {

struct PendingWork {
  std::weak_ptr<WorkState> state;
  const void* callback;  // The one that made the call, or null.
  c10::DeviceIndex device;
  c10::SmallVector<const c10::StorageImpl*, 2> storages;
};

struct PendingWorkList {
  std::mutex mutex;
  std::vector<PendingWork> entries;
};

// Returns the first error.
template <class Matches>
std::exception_ptr finish_work(Matches matches) {
  auto& list = process_local<PendingWorkList>();
  const void* const callback = sequencer::running_callback();
  std::vector<std::pair<StatePointer, bool>> found;
  std::unique_lock lock(list.mutex);
  for (const PendingWork& each : list.entries) {
    if (matches(each)) found.emplace_back(each.state.lock(), each.callback == callback);
  }
  lock.unlock();
  WorkStates states;
  for (const auto& [state, is_own] : found) {
    if (!state || state->is_finished()) continue;
    // Others' calls may be queued until this callback has returned, so it must not wait for those.
    if (callback == nullptr || is_own || !state->is_queued()) states.push_back(state);
  }
  if (states.empty()) return nullptr;
  std::optional<pybind11::gil_scoped_release> without_gil;
  if (PyGILState_Check() != 0) without_gil.emplace();
  std::exception_ptr error;
  for (const StatePointer& state : states) {
    state->wait_leaving_callbacks();
    if (!error) error = state->error();
  }
  return error;
}

}  // namespace

void add_pending_work(const StatePointer& state, at::TensorList inputs, at::TensorList results) {
  const at::TensorList first = inputs.empty() ? results : inputs;
  if (first.empty() || !is_npu(first.front().device())) return;
  PendingWork work{state, sequencer::running_callback(), first.front().device().index(), {}};
  for (const at::TensorList tensors : {inputs, results}) {
    for (const at::Tensor& each : tensors) {
      if (each.has_storage()) work.storages.push_back(each.storage().unsafeGetStorageImpl());
    }
  }
  auto& list = process_local<PendingWorkList>();
  const std::lock_guard lock(list.mutex);
  if (list.entries.size() == list.entries.capacity()) {
    std::erase_if(list.entries, [](const PendingWork& each) { return each.state.expired(); });
    list.entries.reserve(2 * list.entries.size());
  }
  list.entries.push_back(std::move(work));
}

void finish_work_on(c10::DeviceIndex device) {
  const auto is_on_device = [&](const PendingWork& each) { return each.device == device; };
  if (const std::exception_ptr error = finish_work(is_on_device)) std::rethrow_exception(error);
}

void finish_work_using(const c10::Storage& storage) {
  finish_work([&](const PendingWork& each) {
    return std::ranges::count(each.storages, storage.unsafeGetStorageImpl()) != 0;
  });
}

}  // namespace shoal::pytorch::npu
