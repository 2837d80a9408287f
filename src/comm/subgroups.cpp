#include "comm/subgroups.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "engine/progress/callbacks.hpp"
#include "support/printable.hpp"

namespace shoal {
namespace detail {
namespace {

std::vector<int> sorted(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

void check_rank(std::string_view call, int rank, int size) {
  if (rank >= 0 && rank < size) return;
  fail(ErrorCode::invalid_argument, "{}: there is no rank {}. The ranks are 0 to {}.", call, rank,
       size - 1);
}

std::vector<int> checked_members(const std::vector<int>& ranks, int own_rank, int parent_size) {
  std::vector<int> members = sorted(ranks);
  if (members.empty()) fail(ErrorCode::invalid_argument, "subgroup: the list of ranks is empty.");
  check_rank("subgroup", members.front() < 0 ? members.front() : members.back(), parent_size);
  if (const auto twice = std::ranges::adjacent_find(members); twice != members.end()) {
    fail(ErrorCode::invalid_argument, "subgroup: rank {} is listed twice.", *twice);
  }
  if (!std::ranges::binary_search(members, own_rank)) {
    fail(ErrorCode::invalid_argument,
         "subgroup: rank {} is not a member of {{{}}}. Only members make this call.", own_rank,
         ranges_of(members));
  }
  return members;
}

Hash hash_of(const std::vector<int>& ranks) {
  Hash hash;
  for (const int rank : ranks) hash.add(rank);
  return hash.add(ranks.size());
}

std::shared_ptr<CommImpl> make_child(const CommImpl& parent, std::uint64_t id,
                                     std::vector<int> world_ranks, std::string name,
                                     const Settings& settings) {
  const InLibrary in_library;
  const bool logs = settings.logs(LogLevel::info);
  const Clock::time_point start = logs ? Clock::now() : Clock::time_point();
  const auto own = std::ranges::find(world_ranks, parent.world_ranks[parent.rank]);
  const int rank = static_cast<int>(own - world_ranks.begin());
  auto child = std::make_shared<CommImpl>(parent.progress_thread, id, std::move(world_ranks), rank,
                                          std::move(name), settings);
  if (logs) {
    settings.log(LogLevel::info,
                 fmt::format("\"{}\": rank {} of {}, derived from \"{}\" in {:.1f} us",
                             printable(child->name), rank, child->size(), printable(parent.name),
                             Seconds(Clock::now() - start).count() * 1e6));
  }
  return child;
}

Communicator derive(CommImpl& parent, const std::vector<int>& ranks, const Options& options,
                    std::string_view kind) {
  const std::vector<int> members = checked_members(ranks, parent.rank, parent.size());
  const Settings settings = parent.settings.with(options);
  std::vector<int> world_ranks(ranks.size());
  std::ranges::transform(ranks, world_ranks.begin(),
                         [&](int rank) { return parent.world_ranks[rank]; });
  // The key uses the sorted list, so that members who order the ranks differently still get the
  // same id, and the engine can report the mismatch.
  const Hash siblings = hash_of(sorted(world_ranks)).add(kind);
  const std::uint64_t key = Hash(siblings).add(options.id).add(options.name).value();
  std::string name =
      options.name.empty() ? parent.name + "{" + ranges_of(members) + "}" : options.name;
  const auto child = make_child(parent, parent.children->next(key), std::move(world_ranks),
                                std::move(name), settings);
  child->group->set_origin({Hash(siblings).add(parent.group->id()).value(), key, options.id,
                            std::bind_front(&GroupIds::claim, parent.children)});
  return Communicator(child);
}

}  // namespace detail

Communicator Communicator::subgroup(const std::vector<int>& ranks, const Options& options) const {
  if (const std::exception_ptr failure = error()) std::rethrow_exception(failure);
  return detail::derive(*impl_, ranks, options);
}

std::optional<Communicator> Communicator::split(int colour, int key, const Options& options) const {
  // A bad option must throw before anything is sent.
  impl_->settings.with(options);
  std::vector<int> all(2 * static_cast<std::size_t>(size()));
  all_gather(std::array{colour, key}, all);
  if (colour < 0) return std::nullopt;
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (all[2 * rank] == colour) ranks.push_back(rank);
  }
  std::ranges::sort(ranks, {}, [&](int rank) { return std::pair(all[2 * rank + 1], rank); });
  return detail::derive(*impl_, ranks, options, "split");
}

}  // namespace shoal
