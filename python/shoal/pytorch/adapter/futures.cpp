#include "futures.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <typeinfo>
#include <unordered_map>

#include "completion_pool.hpp"
#include "interrupts.hpp"
#include "npu/device.hpp"
#include "process_local.hpp"
#include "sequencer.hpp"

namespace shoal::pytorch::futures {
namespace {

namespace py = pybind11;
using Awaits = sequencer::Attachment::Awaits;

// An operation that a future waits for, directly or through other futures.
struct Dependency {
  std::weak_ptr<WorkState> state;
  sequencer::Sequence sequence;
  Communicators comms;
};
using Dependencies = std::shared_ptr<const std::vector<Dependency>>;

struct TrackedFuture {
  Dependencies dependencies;
  std::shared_ptr<Completion> completed;
};

struct FutureRegistry {
  std::mutex mutex;
  std::unordered_map<const Future*, TrackedFuture> pending;
};

FutureRegistry& registry() { return process_local<FutureRegistry>(); }

thread_local bool is_in_comm_hook = false;

void record(const Pointer& future, Dependencies dependencies) {
  const auto completed = std::make_shared<Completion>();
  FutureRegistry& all = registry();
  std::unique_lock lock(all.mutex);
  all.pending[future.get()] = {std::move(dependencies), completed};
  lock.unlock();
  // The entry goes with the callback, which a future drops when it completes or is destroyed.
  const std::shared_ptr<const Future> entry(future.get(), [](const Future* key) {
    std::unique_lock erasing(registry().mutex);
    const auto erased = registry().pending.extract(key);
    erasing.unlock();
  });
  future->addCallback([entry, completed](Future& /*future*/) { mark_done(*completed); },
                      /*uses_future=*/false);
}

// The result is empty for a future that the program completes itself.
TrackedFuture find_tracked(const Pointer& future) {
  FutureRegistry& all = registry();
  const std::lock_guard lock(all.mutex);
  const auto found = all.pending.find(future.get());
  return found != all.pending.end() ? found->second : TrackedFuture();
}

// Every collective that an untracked future could be waiting for.
Dependencies pending_collectives() {
  auto found = std::make_shared<std::vector<Dependency>>();
  FutureRegistry& all = registry();
  const std::lock_guard lock(all.mutex);
  for (const auto& [future, tracked] : all.pending) {
    std::ranges::copy_if(*tracked.dependencies, std::back_inserter(*found),
                         [](const Dependency& each) { return !each.sequence.is_p2p(); });
  }
  return found;
}

sequencer::CallbackPointer reserve_place(const Pointer& future, const Dependencies& dependencies,
                                         std::int64_t code) {
  if (!dependencies) return sequencer::attach({future.get(), code, Awaits::unknown, {}});
  sequencer::Attachment attachment{future.get(), code, Awaits::collectives, {}};
  WorkStates states;
  for (const Dependency& each : *dependencies) {
    if (auto state = each.state.lock()) states.push_back(std::move(state));
    if (each.sequence.is_p2p()) {
      attachment.awaits = Awaits::p2p;
    } else if (std::ranges::count(attachment.groups, each.sequence.group) == 0) {
      attachment.groups.push_back(each.sequence.group);
    }
  }
  auto callback = sequencer::attach(std::move(attachment));
  const auto count_down = countdown_to(states.size() + 1, [callback] { mark_due(callback); });
  for (const auto& state : states) state->when_ended(count_down);
  count_down();
  return callback;
}

// A send or receive times out, or learns that its peer shrinks, only during a wait in the library.
void wait_for_p2p(const Pointer& future, const std::vector<Dependency>& dependencies) {
  for (const Dependency& each : dependencies) {
    if (!each.sequence.is_p2p() || future->completed()) continue;
    if (const auto state = each.state.lock()) state->wait();
  }
}

// DistributedDataParallel starts a bucket from a hook of this type on a gradient's accumulator.
bool is_in_reducer() {
  const auto node = torch::autograd::get_current_node();
  return node && is_main_thread() && std::ranges::any_of(node->post_hooks(), [](const auto& each) {
           const auto& hook = *each;
           return std::strstr(typeid(hook).name(), "LambdaPostHook") != nullptr;
         });
}

// A future of npu tensors names no device, since it has no stream to wait for. Its callback then
// gets the current device of the thread that attaches it.
std::optional<c10::Device> device_for_callback(const Future& future) {
  if (!future.devices().empty()) return future.devices().front();
  if (!npu::is_npu(c10::Device(c10::kPrivateUse1, 0))) return std::nullopt;
  return c10::impl::VirtualGuardImpl(c10::kPrivateUse1).getDevice();
}

}  // namespace

Pointer from_python(const py::handle& future) {
  return future.cast<const torch::jit::PythonFutureWrapper&>().fut;
}

void track(const Pointer& future, const StatePointer& state) {
  if (future->completed()) return;
  auto dependencies = std::make_shared<std::vector<Dependency>>();
  for (const auto& each : state->parts().empty() ? WorkStates{state} : state->parts()) {
    if (auto comms = each->comms()) dependencies->push_back({each, each->sequence(), *comms});
  }
  record(future, std::move(dependencies));
  if (is_in_comm_hook || !is_in_reducer()) return;
  torch::autograd::Engine::get_default_engine().queue_callback([state] { state->wait(); });
}

void track_joined(const Pointer& future, const std::vector<Pointer>& parts) {
  auto all = std::make_shared<std::vector<Dependency>>();
  for (const Pointer& part : parts) {
    if (const Dependencies each = find_tracked(part).dependencies) {
      all->insert(all->end(), each->begin(), each->end());
    } else if (!part->completed()) {
      return;
    }
  }
  record(future, std::move(all));
}

// The callback goes on a second future, which completes when the sequencer lets it run.
py::object attach(const py::object& method, const py::object& future, const py::object& callback,
                  std::int64_t code, bool names_collective, bool names_p2p) {
  const Pointer source = from_python(future);
  const Dependencies dependencies = find_tracked(source).dependencies;
  if (source->completed() || (!dependencies && sequencer::is_idle()) ||
      completion_pool::is_closed()) {
    const sequencer::InlineCallback runs_now(code);
    return method(future, callback);
  }
  const Pointer trigger = source->createInstance(c10::NoneType::get());
  py::object result = method(std::make_shared<torch::jit::PythonFutureWrapper>(trigger), callback);
  const Pointer derived = result.is_none() ? Pointer() : from_python(result);
  {
    const py::gil_scoped_release release;
    if (derived && dependencies) record(derived, dependencies);
    if (names_collective) sequencer::note_call(code, /*is_p2p=*/false);
    if (names_p2p) sequencer::note_call(code, /*is_p2p=*/true);
    const auto place = reserve_place(source, dependencies, code);
    const auto run = [place, trigger, device = device_for_callback(*trigger)](Future& /*future*/) {
      sequencer::run(place, [trigger, device] {
        const c10::OptionalDeviceGuard current(device);
        trigger->markCompleted();
      });
    };
    source->addCallback(run, /*uses_future=*/false);
  }
  return result;
}

void wait(const Pointer& future) {
  if (!future->completed()) {
    auto [dependencies, completed] = find_tracked(future);
    if (!dependencies) {
      if (sequencer::is_idle()) return;
      completed = std::make_shared<Completion>();
      future->addCallback([event = completed](Future& /*future*/) { mark_done(*event); }, false);
    }
    try {
      if (dependencies) wait_for_p2p(future, *dependencies);
      // This polls too, since `completed` is set only after the future's earlier callbacks.
      while (!future->completed())
        wait_interruptibly(*completed, deadline_after(interrupt_check_period));
    } catch (const c10::Error&) {
      throw;
    } catch (const std::exception&) {
      if (!dependencies) dependencies = pending_collectives();
      for (const Dependency& each : *dependencies) interrupt(each.comms);
      throw;
    }
  }
  // This makes the current streams wait for the future's results.
  future->wait();
}

void wait_after_backward(const Pointer& future) {
  if (future->completed() || !is_in_reducer()) return;
  torch::autograd::Engine::get_default_engine().queue_callback([future] { wait(future); });
}

void set_in_hook(bool is_in_hook) { is_in_comm_hook = is_in_hook; }

}  // namespace shoal::pytorch::futures
