// Creating, splitting, shrinking and destroying a process group.
#include "backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "shoal/init.hpp"
#include "store.hpp"
#include "support/clock.hpp"

namespace shoal::pytorch {
namespace {

constexpr int shrink_aborts = 1;  // torch.distributed's SHRINK_ABORT.
constexpr Milliseconds shrink_grace(3000);

std::atomic<sequencer::GroupId> groups_made = 0;

// PyTorch always passes a timeout, so SHOAL_TIMEOUT applies only when that is PyTorch's default.
Milliseconds effective_timeout(Milliseconds given) {
  const char* const text = std::getenv("SHOAL_TIMEOUT");
  if (given != kBackendDefaultTimeout || text == nullptr) return given;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  // The library refuses a bad value, with a message that says what is valid.
  if (*end != '\0' || !(seconds > 0)) return given;
  return Milliseconds(std::llround(1000 * std::clamp(seconds, 0.001, 1e9)));
}

// Such as "group 2 of ranks 0-3,6". PyTorch's own names count all the groups that a process has
// made, so they differ between ranks once some have made a group that the others did not see.
std::string group_name(const char* kind, int number, std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::string name = c10::str(kind, " ", number, " of ranks ");
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    name += c10::str(first == 0 ? "" : ",", ranks[first]);
    if (last != first) name += c10::str("-", ranks[last]);
  }
  return name;
}

// The keys through which a new group and its subgroups bootstrap if they have no working parent.
StorePointer store_within(const StorePointer& store, const std::string& name) {
  return c10::make_intrusive<c10d::PrefixStore>(name, store);
}

}  // namespace

Backend::Backend(const Communicator& communicator, StorePointer store, Milliseconds timeout,
                 const Chip* chip)
    : c10d::Backend(communicator.rank(), communicator.size()),
      id_(++groups_made),
      store_(std::move(store)),
      chip_(chip),
      timeout_(timeout),
      communicator_(communicator) {}

Backend::Pointer Backend::start(const StorePointer& store, int rank, int size,
                                const std::string& name, Milliseconds timeout) {
  timeout = effective_timeout(timeout);
  return with_torch_errors([&]() -> Pointer {
    const Chip* chip = Chip::from_environment();
    TorchStore keys(store, timeout);
    const Communicator world = shoal::init(keys, rank, size, {.name = name, .timeout = timeout});
    return c10::make_intrusive<Backend>(world, store, timeout, chip);
  });
}

Backend::Pointer Backend::derive(Backend* parent, const StorePointer& store,
                                 const std::vector<int>& ranks, int own_rank, int number,
                                 Milliseconds timeout) {
  const std::string name = group_name("group", number, ranks);
  return subgroup(parent, store_within(parent != nullptr ? parent->store_ : store, name), ranks,
                  own_rank, name, effective_timeout(timeout));
}

Backend::Pointer Backend::subgroup(Backend* parent, const StorePointer& store,
                                   const std::vector<int>& ranks, int own_rank,
                                   const std::string& name, Milliseconds timeout) {
  return with_torch_errors([&]() -> Pointer {
    const Chip* chip = Chip::from_environment();
    const auto source = parent != nullptr ? parent->comms_if_any() : std::nullopt;
    TorchStore keys(store, timeout);
    const Communicator group = init_subgroup(source ? &source->host : nullptr, keys, ranks,
                                             own_rank, {.name = name, .timeout = timeout});
    return c10::make_intrusive<Backend>(group, store, timeout, chip);
  });
}

Backend::Pointer Backend::split(const StorePointer& /*store*/, const std::vector<int>& ranks,
                                const c10::intrusive_ptr<Options>& options) {
  if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end()) return {};
  std::vector<int> members = ranks;
  std::ranges::sort(members);
  std::unique_lock lock(mutex_);
  const std::string name = group_name("split", ++splits_[members], members);
  lock.unlock();
  return subgroup(this, store_within(store_, name), ranks, rank_, name,
                  effective_timeout(options->timeout));
}

Backend::Pointer Backend::shrink(const Sizes& excluded, int flags,
                                 const c10::intrusive_ptr<Options>& options) {
  return with_torch_errors([&]() -> Pointer {
    const Milliseconds timeout = options ? effective_timeout(options->timeout) : timeout_.load();
    const Communicator parent = communicator();
    const Communicator shrunk =
        parent.shrink(std::vector<int>(excluded.begin(), excluded.end()),
                      {.name = parent.name() + ", shrunk", .timeout = timeout});
    // PyTorch destroys this group next, which would hang on a call that needs an excluded rank.
    const Clock::time_point deadline = deadline_after(shrink_grace);
    const auto ends = [&](const auto& state) { return state->wait_until(deadline); };
    if ((flags & shrink_aborts) != 0 ||
        !std::ranges::all_of(pending_collectives_->unfinished(), ends))
      abort();
    const std::string place = group_name("shrunk", 1, shrunk.world_ranks());
    return c10::make_intrusive<Backend>(shrunk, store_within(store_, place), timeout, chip_);
  });
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
}

void Backend::setTimeout(Milliseconds timeout) {
  with_torch_errors([&] { all_comms().set_timeout(timeout); });
  timeout_ = timeout;
}

std::optional<Communicators> Backend::comms_if_any() {
  const auto gpu = accelerator_.gpu();
  const std::lock_guard lock(mutex_);
  return communicator_ ? std::optional(Communicators{*communicator_, gpu}) : std::nullopt;
}

Communicator Backend::communicator() {
  const std::lock_guard lock(mutex_);
  if (!refuses_calls_) return *communicator_;
  fail(ErrorCode::invalid_argument, "the process group has been destroyed.");
}

c10d::ErrorType Backend::getError() {
  const auto comms = comms_if_any();
  try {
    if (const auto error = comms ? comms->error() : nullptr) std::rethrow_exception(error);
    return c10d::ErrorType::SUCCESS;
  } catch (const Error& error) {
    switch (error.code()) {
      case ErrorCode::timeout: return c10d::ErrorType::TIMEOUT;
      case ErrorCode::peer_died:
      case ErrorCode::peer_left: return c10d::ErrorType::REMOTE_ERROR;
      default: return c10d::ErrorType::COMM_ERROR;
    }
  }
}

void Backend::abort() {
  if (const auto comms = comms_if_any()) with_torch_errors([&] { comms->abort(); });
}

// Waits for the collectives that have started, and for those that earlier callbacks will make,
// since peers depend on them. Sends and receives are cancelled, since they may never be matched.
void Backend::shutdown() {
  const std::optional<Communicators> comms = comms_if_any();
  if (!comms) return;
  try {
    if (!sequencer::is_idle()) {
      const sequencer::OrderedLock ordered_lock("destroy_process_group", id_, *comms, timeout_,
                                                /*is_shutdown=*/true);
      // The callbacks may be waiting for a peer that must first learn that this rank is leaving.
      while (!ordered_lock.wait_until(deadline_after(Milliseconds(25)))) {
        if (!pending_collectives_->unfinished().empty()) comms->host.finalize();
      }
    }
  } catch (const Error&) {
    // The group has failed. Its calls report that.
  }
  std::unique_lock lock(mutex_);
  refuses_calls_ = true;
  lock.unlock();
  with_torch_errors([&] {
    comms->host.finalize();
    for (const auto& state : pending_collectives_->unfinished()) state->wait();
    // `finalize` has cancelled those on the host, so only GPU ones can be left.
    for (const auto& state : pending_p2p_->unfinished()) state->abort();
  });
  accelerator_.close();
  lock.lock();
  communicator_.reset();
}

}  // namespace shoal::pytorch
