#include "futures.hpp"

#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <typeinfo>
#include <unordered_map>

#include "completers.hpp"
#include "interrupts.hpp"
#include "sequencer.hpp"

namespace shoal::pytorch::futures {
namespace {

namespace py = pybind11;
using Awaits = sequencer::Attachment::Awaits;

// A call that a future awaits, directly or through other futures.
struct Dependency {
  std::weak_ptr<Job> job;
  sequencer::Sequence sequence;
  Carrier carrier;
};
using Dependencies = std::shared_ptr<const std::vector<Dependency>>;

struct Tracked {
  Dependencies dependencies;
  std::shared_ptr<Event> completed;
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<const Future*, Tracked> pending;
};

// Never destroyed, since futures may outlive it. A forked child starts afresh.
Registry& registry() {
  static Registry* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Registry; });
    return new Registry;
  }();
  return *current;
}

thread_local bool is_in_comm_hook = false;

void record(const Pointer& future, Dependencies dependencies) {
  const auto completed = std::make_shared<Event>();
  Registry& all = registry();
  std::unique_lock lock(all.mutex);
  all.pending[future.get()] = {std::move(dependencies), completed};
  lock.unlock();
  // A future drops its callbacks when it completes, or else when it is destroyed.
  const std::shared_ptr<const Future> entry(future.get(), [](const Future* key) {
    std::unique_lock erasing(registry().mutex);
    const auto erased = registry().pending.extract(key);
    erasing.unlock();
  });
  future->addCallback([entry, completed](Future& /*future*/) { completed->set(); },
                      /*uses_future=*/false);
}

// Empty for a future that the program completes.
Tracked find_tracked(const Pointer& future) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  const auto found = all.pending.find(future.get());
  return found != all.pending.end() ? found->second : Tracked();
}

// All that a future of the program's could be waiting for.
Dependencies pending_collectives() {
  auto found = std::make_shared<std::vector<Dependency>>();
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  for (const auto& [future, tracked] : all.pending) {
    std::ranges::copy_if(*tracked.dependencies, std::back_inserter(*found),
                         [](const Dependency& each) { return !each.sequence.is_transfer(); });
  }
  return found;
}

sequencer::CallbackPointer reserve_place(const Pointer& future, const Dependencies& dependencies,
                                         std::int64_t code) {
  if (!dependencies) return sequencer::attach({future.get(), code, Awaits::unknown, {}});
  sequencer::Attachment attachment{future.get(), code, Awaits::collectives, {}};
  Jobs jobs;
  for (const Dependency& each : *dependencies) {
    if (auto job = each.job.lock()) jobs.push_back(std::move(job));
    if (each.sequence.is_transfer()) {
      attachment.awaits = Awaits::transfers;
    } else if (std::ranges::count(attachment.groups, each.sequence.group) == 0) {
      attachment.groups.push_back(each.sequence.group);
    }
  }
  auto callback = sequencer::attach(std::move(attachment));
  const auto count_down = after_calls(jobs.size() + 1, [callback] { mark_due(callback); });
  for (const auto& job : jobs) job->when_ended(count_down);
  count_down();
  return callback;
}

// Only a wait inside the library times a send or receive out, or learns that its peer shrinks.
void await_transfers(const Pointer& future, const std::vector<Dependency>& dependencies) {
  for (const Dependency& each : dependencies) {
    if (!each.sequence.is_transfer() || future->completed()) continue;
    if (const auto job = each.job.lock()) job->wait();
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

}  // namespace

Pointer from_python(const py::handle& future) {
  return future.cast<const torch::jit::PythonFutureWrapper&>().fut;
}

void track(const Pointer& future, const std::shared_ptr<Job>& job) {
  if (future->completed()) return;
  auto dependencies = std::make_shared<std::vector<Dependency>>();
  for (const auto& each : job->is_joining() ? job->parts() : Jobs{job}) {
    if (auto carrier = each->carrier()) dependencies->push_back({each, each->sequence(), *carrier});
  }
  record(future, std::move(dependencies));
  if (is_in_comm_hook || !is_in_reducer()) return;
  torch::autograd::Engine::get_default_engine().queue_callback([job] { job->wait(); });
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
                  std::int64_t code, bool names_collective, bool names_transfer) {
  const Pointer source = from_python(future);
  const Dependencies dependencies = find_tracked(source).dependencies;
  if (source->completed() || (!dependencies && sequencer::is_idle()) || completers::are_closed()) {
    const sequencer::InlineCallback runs_now(code);
    return method(future, callback);
  }
  const Pointer trigger = source->createInstance(c10::NoneType::get());
  py::object result = method(std::make_shared<torch::jit::PythonFutureWrapper>(trigger), callback);
  const Pointer derived = result.is_none() ? Pointer() : from_python(result);
  {
    const py::gil_scoped_release release;
    if (derived && dependencies) record(derived, dependencies);
    if (names_collective) sequencer::note_call(code, /*is_transfer=*/false);
    if (names_transfer) sequencer::note_call(code, /*is_transfer=*/true);
    const auto place = reserve_place(source, dependencies, code);
    const auto run = [place, trigger](Future& /*future*/) {
      sequencer::run(place, [trigger] {
        c10::OptionalDeviceGuard current;
        if (!trigger->devices().empty()) current.reset_device(trigger->devices().front());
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
      completed = std::make_shared<Event>();
      future->addCallback([event = completed](Future& /*future*/) { event->set(); }, false);
    }
    try {
      if (dependencies) await_transfers(future, *dependencies);
      // The event comes late if the future has earlier callbacks.
      while (!future->completed())
        completed->wait_until(Clock::now() + std::chrono::milliseconds(25));
    } catch (const c10::Error&) {
      throw;
    } catch (const std::exception&) {
      if (!dependencies) dependencies = pending_collectives();
      for (const Dependency& each : *dependencies) interrupt(each.carrier);
      throw;
    }
  }
  // This makes the current streams follow its results.
  future->wait();
}

void wait_after_backward(const Pointer& future) {
  if (future->completed() || !is_in_reducer()) return;
  torch::autograd::Engine::get_default_engine().queue_callback([future] { wait(future); });
}

void set_in_hook(bool is_in_hook) { is_in_comm_hook = is_in_hook; }

}  // namespace shoal::pytorch::futures
