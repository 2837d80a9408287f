// Gives a process group new members, which start a new job through the group's store.
#include "backend.hpp"

#ifdef C10D_BACKEND_HAS_RECONFIGURE

#include <c10/util/hash.h>

#include <algorithm>
#include <charconv>
#include <random>
#include <string_view>

#include "store.hpp"

namespace shoal::pytorch {
namespace {

constexpr std::string_view handle_prefix = "shoal:";

// A handle is the prefix, the rank that its group was created with, a colon and a random number.
int first_rank_in(const std::string& handle) {
  int rank = 0;
  if (handle.starts_with(handle_prefix)) {
    const char* const digits = handle.data() + handle_prefix.size();
    const auto [rest, error] = std::from_chars(digits, handle.data() + handle.size(), rank);
    if (error == std::errc() && *rest == ':') return rank;
  }
  refuse("reconfigure", '"', handle, "\" is not the handle of a Shoal group. Every member must ",
         "use Shoal, and pass on what get_reconfigure_handle returns");
}

// Returns the handles in the order of the new ranks.
std::vector<std::string> members_of(const c10d::ReconfigureOptions& options) {
  const auto to_vector = [](const auto& all) { return std::vector(all.begin(), all.end()); };
  std::vector<std::string> given = std::visit(to_vector, options.handles);
  std::set<std::pair<int, std::string>> sorted;
  for (const std::string& handle : given) {
    if (!sorted.emplace(first_rank_in(handle), handle).second) {
      refuse("reconfigure", "the handle \"", handle, "\" is listed twice");
    }
  }
  if (std::holds_alternative<std::vector<std::string>>(options.handles)) return given;
  std::vector<std::string> members;
  members.reserve(sorted.size());
  for (const auto& [rank, handle] : sorted) members.push_back(handle);
  return members;
}

}  // namespace

std::string Backend::get_reconfigure_handle() const {
  std::call_once(handle_made_, [&] {
    std::random_device random;
    handle_ = c10::str(handle_prefix, rank_, ":", random(), "-", random());
  });
  return handle_;
}

WorkPointer Backend::reconfigure(const c10d::ReconfigureOptions& options) {
  return with_torch_errors([&] {
    const std::lock_guard one_at_a_time(reconfigure_mutex_);
    const std::vector<std::string> members = members_of(options);
    const auto own = std::ranges::find(members, get_reconfigure_handle());
    if (own == members.end()) refuse("reconfigure", "this rank's own handle is not listed");
    const Milliseconds timeout = current_timeout();
    const Milliseconds limit = options.timeout.value_or(timeout);
    if (limit.count() <= 0) refuse("reconfigure", "the timeout must be positive");
    if (!used_uuids_.insert(options.uuid).second) {
      refuse("reconfigure", "the uuid ", options.uuid, " has been used. Pass a new one each time");
    }

    leave_members();
    // Ranks that were given different lists must not meet, or they would mistake each other's rank.
    const StorePointer store = store_within(
        first_store_,
        c10::str("reconfigure/", options.uuid, "/", c10::sha1(c10::Join(",", members)).str()));
    TorchStore keys(store, limit);
    const Communicator group =
        shoal::init(keys, static_cast<int>(own - members.begin()), static_cast<int>(members.size()),
                    {.name = name_, .timeout = timeout, .start_timeout = limit});
    wait_for_old_callbacks(group);
    join_members(group, store, options.uuid);

    auto work = c10::make_intrusive<WorkShoal>(c10d::OpType::UNKNOWN, "shoal:reconfigure",
                                               at::TensorList(), at::TensorList());
    if (const auto end_profile = work->take_end_of_profile()) end_profile();
    work->set_timeout(limit);
    return work;
  });
}

// A group that works is not aborted, since a slower peer may still be finishing its last call.
void Backend::leave_members() {
  abort_hooks_->set_armed(false);
  const std::optional<Communicators> comms = comms_if_any();
  if (!comms) return;
  // If a callback's call were refused, a call that is queued behind it would take its place.
  if (!queued_calls_start_soon(*comms) || !collectives_end_soon()) comms->abort();
  close(*comms, not_configured);
}

// Their calls were meant for the old members, so they must run while the group refuses calls.
void Backend::wait_for_old_callbacks(const Communicator& group) {
  while (!sequencer::is_idle()) {
    try {
      const sequencer::OrderedLock lock("reconfigure", id_, {group}, timeout_,
                                        /*is_shutdown=*/true);
      lock.wait_until(Clock::time_point::max());
      return;
    } catch (const Error&) {
      // Otherwise the error is that of an old call, which was queued ahead.
      if (group.error()) throw;
    }
  }
}

void Backend::join_members(const Communicator& group, const StorePointer& store,
                           std::int64_t uuid) {
  const std::lock_guard lock(mutex_);
  if (group.size() != size_) options_->global_ranks_in_group.clear();
  rank_ = group.rank();
  size_ = group.size();
  store_ = store;
  group.set_timeout(timeout_.load());
  // Old and new members must count alike from here on.
  collectives_ = 0;
  transfers_ = 0;
  splits_.clear();
  ++generation_;
  ++membership_changes;
  label_ = nullptr;
  label_suffix_ = c10::str("@", uuid);
  communicator_ = group;
  refusal_ = nullptr;
  abort_hooks_->set_armed(true);
}

}  // namespace shoal::pytorch

#endif
