// A process group's life.
#include "backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "shoal/init.hpp"
#include "store.hpp"

namespace shoal::pytorch {
namespace {

constexpr int shrink_aborts = 1;  // torch.distributed's SHRINK_ABORT.
constexpr Milliseconds shrink_grace(3000);

std::atomic<sequencer::GroupId> groups_made = 0;

// PyTorch always gives a timeout, so its default stands for none.
Milliseconds with_setting(Milliseconds given) {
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

// Where a new group, and later its own groups, may meet if they must start afresh.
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
  timeout = with_setting(timeout);
  return translating([&]() -> Pointer {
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
                  own_rank, name, with_setting(timeout));
}

Backend::Pointer Backend::subgroup(Backend* parent, const StorePointer& store,
                                   const std::vector<int>& ranks, int own_rank,
                                   const std::string& name, Milliseconds timeout) {
  return translating([&]() -> Pointer {
    const Chip* chip = Chip::from_environment();
    const auto source = parent != nullptr ? parent->communicator_if_any() : std::nullopt;
    TorchStore keys(store, timeout);
    const Communicator group = init_subgroup(source ? &*source : nullptr, keys, ranks, own_rank,
                                             {.name = name, .timeout = timeout});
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
                  with_setting(options->timeout));
}

Backend::Pointer Backend::shrink(const Sizes& excluded, int flags,
                                 const c10::intrusive_ptr<Options>& options) {
  return translating([&]() -> Pointer {
    const Milliseconds timeout = options ? with_setting(options->timeout) : timeout_.load();
    const Communicator parent = communicator();
    const Communicator shrunk =
        parent.shrink(std::vector<int>(excluded.begin(), excluded.end()),
                      {.name = parent.name() + ", shrunk", .timeout = timeout});
    // PyTorch destroys this group next, which must not wait for a call that awaits an excluded
    // rank.
    const Clock::time_point deadline = deadline_in(shrink_grace);
    const auto ends = [&](const auto& job) { return job->wait_until(deadline); };
    if ((flags & shrink_aborts) != 0 || !std::ranges::all_of(collective_jobs_->unsettled(), ends))
      abort();
    const std::string place = group_name("shrunk", 1, shrunk.world_ranks());
    return c10::make_intrusive<Backend>(shrunk, store_within(store_, place), timeout, chip_);
  });
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
}

void Backend::setTimeout(Milliseconds timeout) {
  translating([&] { Carrier{communicator(), accelerator_.gpu()}.set_timeout(timeout); });
  timeout_ = timeout;
}

Backend::Extension::Extension(const Backend& backend, const Carrier& carrier, Milliseconds limit)
    : backend_(backend) {
  if (limit <= backend.timeout_.load()) return;
  carrier.set_timeout(limit);
  extended_ = &carrier;
}

Backend::Extension::~Extension() {
  if (extended_ != nullptr) extended_->set_timeout(backend_.timeout_.load());
}

std::optional<Communicator> Backend::communicator_if_any() {
  const std::lock_guard lock(mutex_);
  return communicator_;
}

std::optional<Carrier> Backend::carrier_if_any() {
  const auto host = communicator_if_any();
  return host ? std::optional(Carrier{*host, accelerator_.gpu()}) : std::nullopt;
}

Communicator Backend::communicator() {
  const std::lock_guard lock(mutex_);
  if (!refuses_calls_) return *communicator_;
  fail(ErrorCode::invalid_argument, "the process group has been destroyed.");
}

c10d::ErrorType Backend::getError() {
  const auto present = carrier_if_any();
  try {
    if (const auto error = present ? present->error() : nullptr) std::rethrow_exception(error);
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
  if (const auto present = carrier_if_any()) translating([&] { present->abort(); });
}

// Peers count on the collectives that have begun, and on those that earlier callbacks will make. A
// receive may never be matched.
void Backend::shutdown() {
  const std::optional<Carrier> carrier = carrier_if_any();
  if (!carrier) return;
  try {
    if (!sequencer::is_idle()) {
      const sequencer::Turn turn("destroy_process_group", id_, *carrier, timeout_,
                                 /*is_last=*/true);
      // The callbacks may await a peer that has yet to hear that this rank is leaving.
      while (!turn.wait_until(deadline_in(Milliseconds(25)))) {
        if (!collective_jobs_->unsettled().empty()) carrier->host.finalize();
      }
    }
  } catch (const Error&) {
    // The group has failed, which is for its calls to report.
  }
  std::unique_lock lock(mutex_);
  refuses_calls_ = true;
  lock.unlock();
  translating([&] {
    carrier->host.finalize();
    for (const auto& job : collective_jobs_->unsettled()) job->wait();
    // Only those on a GPU can still be open.
    for (const auto& job : transfer_jobs_->unsettled()) job->abort();
  });
  accelerator_.close();
  lock.lock();
  communicator_.reset();
}

}  // namespace shoal::pytorch
