// Creating, splitting, shrinking and destroying a process group.
#include "backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "shoal/init.hpp"
#include "store.hpp"
#include "support/clock.hpp"

namespace shoal::pytorch {
namespace {

constexpr int shrink_aborts = 1;  // torch.distributed's SHRINK_ABORT.
constexpr Milliseconds old_calls_grace(3000);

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

Backend& as_shoal(const Backend::Pointer& backend) { return static_cast<Backend&>(*backend); }

}  // namespace

Backend::Backend(int rank, int size, std::string name, StorePointer store,
                 c10::intrusive_ptr<Options> options)
    : c10d::Backend(rank, size),
      id_(++groups_made),
      name_(std::move(name)),
      first_store_(store),
      options_(std::move(options)),
      chip_(Chip::from_environment()),
      timeout_(options_->timeout),
      refusal_(not_configured),
      store_(std::move(store)) {
  ++membership_changes;
}

c10::intrusive_ptr<Backend> Backend::make(int rank, int size, std::string name, StorePointer store,
                                          Milliseconds timeout) {
  return c10::make_intrusive<Backend>(rank, size, std::move(name), std::move(store),
                                      c10::make_intrusive<Options>("shoal", timeout));
}

c10::intrusive_ptr<Backend> Backend::with_members(Factory factory, const Communicator& group,
                                                  StorePointer store, Milliseconds timeout) {
  auto backend = factory(group.rank(), group.size(), group.name(), std::move(store), timeout);
  backend->communicator_ = group;
  backend->refusal_ = nullptr;
  return backend;
}

Backend::Pointer Backend::without_members(Factory factory, const StorePointer& store, int rank,
                                          int size, const std::string& name, Milliseconds timeout) {
  return with_torch_errors(
      [&]() -> Pointer { return factory(rank, size, name, store, effective_timeout(timeout)); });
}

Backend::Pointer Backend::start(Factory factory, const StorePointer& store, int rank, int size,
                                const std::string& name, Milliseconds timeout) {
  timeout = effective_timeout(timeout);
  return with_torch_errors([&]() -> Pointer {
    Chip::from_environment();  // A bad name is refused before any wait for peers.
    TorchStore keys(store, timeout);
    const Communicator world = shoal::init(keys, rank, size, {.name = name, .timeout = timeout});
    return with_members(factory, world, store, timeout);
  });
}

Backend::Pointer Backend::derive(Factory factory, Backend* parent, const StorePointer& store,
                                 const std::vector<int>& ranks, int own_rank, int number,
                                 Milliseconds timeout) {
  const std::string name = group_name("group", number, ranks);
  return subgroup(factory, parent, store_within(parent != nullptr ? parent->store() : store, name),
                  ranks, own_rank, name, effective_timeout(timeout));
}

Backend::Pointer Backend::subgroup(Factory factory, Backend* parent, const StorePointer& store,
                                   const std::vector<int>& ranks, int own_rank,
                                   const std::string& name, Milliseconds timeout) {
  return with_torch_errors([&]() -> Pointer {
    const auto source = parent != nullptr ? parent->comms_if_any() : std::nullopt;
    TorchStore keys(store, timeout);
    const Communicator group = init_subgroup(source ? &source->host : nullptr, keys, ranks,
                                             own_rank, {.name = name, .timeout = timeout});
    const auto backend = with_members(factory, group, store, timeout);
    // The fall-back goes through the store, unless the group has only one member.
    backend->is_derived_ = source && !source->host.error() && !keys.is_used();
    return backend;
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
  Pointer child = subgroup(factory(), this, store_within(store(), name), ranks, rank_, name,
                           effective_timeout(options->timeout));
  Options& filled = *as_shoal(child).options_;
  filled.group_name = options->group_name;
  const std::vector<std::uint64_t> all = global_ranks();
  for (const int rank : ranks) filled.global_ranks_in_group.push_back(all.at(rank));
  return child;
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
    if ((flags & shrink_aborts) != 0 || !collectives_end_soon()) abort();
    const std::string place = group_name("shrunk", 1, shrunk.world_ranks());
    auto child = with_members(factory(), shrunk, store_within(store(), place), timeout);
    // The default group lists no ranks, and PyTorch numbers them afresh when that shrinks.
    const std::vector<std::uint64_t>& listed = options_->global_ranks_in_group;
    for (std::int64_t rank = 0; rank < std::ssize(listed); ++rank) {
      if (std::ranges::count(excluded, rank) != 0) continue;
      child->options_->global_ranks_in_group.push_back(listed[rank]);
    }
    return child;
  });
}

bool Backend::queued_calls_start_soon(const Communicators& comms) try {
  if (sequencer::is_idle()) return true;
  const sequencer::OrderedLock lock("reconfigure", id_, comms, timeout_, /*is_shutdown=*/true);
  return lock.wait_until(deadline_after(old_calls_grace));
} catch (const Error&) {
  return false;
}

bool Backend::collectives_end_soon() {
  const Clock::time_point deadline = deadline_after(old_calls_grace);
  return std::ranges::all_of(pending_collectives_->unfinished(),
                             [&](const auto& state) { return state->wait_until(deadline); });
}

StorePointer Backend::store() {
  const std::lock_guard lock(mutex_);
  return store_;
}

std::vector<std::uint64_t> Backend::global_ranks() const {
  if (std::ssize(options_->global_ranks_in_group) == size_) return options_->global_ranks_in_group;
  std::vector<std::uint64_t> all(size_);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(*options_);
}

void Backend::setTimeout(Milliseconds timeout) {
  const std::lock_guard lock(timeout_mutex_);
  options_->timeout = timeout;
  apply_timeout();
}

void Backend::apply_timeout() {
  const Milliseconds timeout = options_->timeout;
  if (timeout.count() <= 0) {
    options_->timeout = timeout_;
    with_torch_errors([&] { refuse("set_timeout", "the timeout must be positive"); });
  }
  if (const auto comms = comms_if_any()) with_torch_errors([&] { comms->set_timeout(timeout); });
  timeout_ = timeout;
}

std::optional<Communicators> Backend::comms_if_any() {
  const auto gpu = accelerator_.gpu();
  const std::lock_guard lock(mutex_);
  return communicator_ ? std::optional(Communicators{*communicator_, gpu}) : std::nullopt;
}

Communicator Backend::communicator() {
  const std::lock_guard lock(mutex_);
  if (refusal_ == nullptr) return *communicator_;
  fail(ErrorCode::invalid_argument, refusal_);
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
  // A hook often refers to its group, and Python cannot collect a cycle that runs through C++.
  const auto release_hooks = c10::make_scope_exit([&] { abort_hooks_->clear(); });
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
  close(*comms, "the process group has been destroyed.");
}

void Backend::close(const Communicators& comms, const char* refusal) {
  std::unique_lock lock(mutex_);
  refusal_ = refusal;
  lock.unlock();
  on_close();
  with_torch_errors([&] {
    comms.host.finalize();
    for (const auto& state : pending_collectives_->unfinished()) state->wait();
    // `finalize` has cancelled those on the host, so only GPU ones can be left.
    for (const auto& state : pending_p2p_->unfinished()) state->abort();
  });
  accelerator_.close();
  lock.lock();
  communicator_.reset();
}

}  // namespace shoal::pytorch
