// `route`: each source lists its assignments, and sends every host those for its experts.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <tuple>

#include "moe/checks.hpp"
#include "moe/routed_op.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t max_experts = std::size_t{1} << 24;
constexpr std::size_t max_tokens = std::numeric_limits<std::int32_t>::max();

// Which rank holds which expert.
class ExpertPlacement {
 public:
  ExpertPlacement(const Experts& experts, int ranks)
      : experts_(experts),
        fewest_(static_cast<int>(experts.count) / (ranks - experts.shared_ranks)),
        fuller_ranks_(static_cast<int>(experts.count) % (ranks - experts.shared_ranks)) {}

  int count_on(int rank) const { return is_shared(rank) ? 1 : first_of(rank + 1) - first_of(rank); }
  int first_on(int rank) const { return is_shared(rank) ? rank / copies() : first_of(rank); }
  int rank_of(int expert) const {
    const int border = fuller_ranks_ * (fewest_ + 1);
    return experts_.shared_ranks +
           (expert < border ? expert / (fewest_ + 1) : fuller_ranks_ + (expert - border) / fewest_);
  }
  int shared_count() const { return experts_.shared_ranks == 0 ? 0 : experts_.shared_count; }
  int shared_rank(int expert, int source) const { return expert * copies() + source % copies(); }

 private:
  bool is_shared(int rank) const { return rank < experts_.shared_ranks; }
  int copies() const { return experts_.shared_ranks / experts_.shared_count; }
  int first_of(int rank) const {
    const int position = rank - experts_.shared_ranks;
    return position * fewest_ + std::min(position, fuller_ranks_);
  }

  Experts experts_;
  int fewest_;
  int fuller_ranks_;  // They have one expert more.
};

void check_experts(const ArgumentChecker& check, const Experts& experts, int ranks) {
  if (experts.count == 0 || experts.count > max_experts) {
    check.refuse("there must be 1 to {} experts, not {}", max_experts,
                 static_cast<std::int64_t>(experts.count));
  }
  if (experts.shared_ranks < 0 || experts.shared_ranks >= ranks) {
    check.refuse("0 to {} of the {} ranks may hold shared experts, not {}", ranks - 1, ranks,
                 experts.shared_ranks);
  }
  if (experts.shared_ranks == 0) return;
  if (experts.shared_count < 1 || experts.shared_ranks % experts.shared_count != 0) {
    check.refuse("{} shared ranks do not divide among {} shared experts", experts.shared_ranks,
                 experts.shared_count);
  }
}

void check_choices(const ArgumentChecker& check, const ExpertChoices& choices) {
  const auto& [ids, tokens, top_k, mask] = choices;
  if (tokens > max_tokens || top_k > max_experts) {
    check.refuse("{} tokens with {} choices each are too many; was a size negative?", tokens,
                 top_k);
  }
  if (ids.count != 0 && ids.type != DataType::int32 && ids.type != DataType::int64) {
    check.refuse("the expert ids are {}, but must be int32 or int64", to_string(ids.type));
  }
  typed(check, "ids", ids, ids.type, tokens, top_k);
  if (mask.count == 0) return;
  if (mask.count != tokens && mask.count != ids.count) {
    check.refuse("the mask has {} elements, but needs {} or {} x {}", mask.count, tokens, tokens,
                 top_k);
  }
  typed(check, "mask", mask, DataType::boolean, mask.count, 1);
}

template <class T>
T element_of(Input buffer, std::size_t index) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(buffer.data) + index * sizeof(T), sizeof(T));
  return value;
}

class Route final : public RoutedOp, private DownwardFlow {
 public:
  explicit Route(const MoeSetting& setting) : DownwardFlow(setting) {}

  CommonArguments common_arguments(const Call& call) const override {
    const auto& [choices, experts, routing] = std::get<RouteArguments>(*call.fusion);
    return {experts.count, choices.top_k, static_cast<std::uint64_t>(experts.shared_ranks),
            static_cast<std::uint64_t>(experts.shared_ranks == 0 ? 0 : experts.shared_count)};
  }

  std::span<const std::size_t> start(const Call& call, std::uint64_t number) override {
    arguments_ = &std::get<RouteArguments>(*call.fusion);
    number_ = number;
    result_ = &RoutingTable::of(arguments_->routing);
    const ArgumentChecker check("route", DataType::int32);
    check_experts(check, arguments_->experts, setting.tree.size());
    check_choices(check, arguments_->choices);
    list_own_assignments(check);
    per_host_.assign(setting.tree.host_count(), 0);
    for (const Assignment& each : own_) ++per_host_[setting.tree.host_of(each.rank)];
    return per_host_;
  }

  Flow* next_flow(int finished_flows, const Agreement& agreement) override {
    if (finished_flows != 0) {
      drop_parents_assignments();
      number_rows();
      return nullptr;
    }
    std::vector<std::size_t>& starts = result_->starts;
    starts.assign(1, 0);
    for (int source = 0; source < setting.tree.size(); ++source) {
      const bool is_own = source == setting.tree.rank();
      starts.push_back(starts.back() + (is_own ? own_.size() : agreement.assignments_from(source)));
    }
    result_->assignments.resize(starts.back());
    std::ranges::copy(own_, result_->assignments.data() + starts[setting.tree.rank()]);
    begin();
    return this;
  }

 private:
  std::string describe(const CommonArguments& arguments) const override {
    const auto [count, top_k, shared_ranks, shared_count] = arguments;
    std::string routed =
        fmt::format("the top {} of {} experts", top_k, static_cast<std::int64_t>(count));
    if (shared_ranks == 0) return routed;
    return fmt::format("{}, with {} shared on {} ranks", routed, static_cast<int>(shared_count),
                       static_cast<int>(shared_ranks));
  }

  void list_own_assignments(const ArgumentChecker& check) {
    const auto& [ids, tokens, top_k, mask] = arguments_->choices;
    const ExpertPlacement placement(arguments_->experts, setting.tree.size());
    const bool masks_tokens = mask.count != 0 && mask.count == tokens;
    const auto order = [&](const Assignment& each) {
      return std::tuple(setting.tree.host_of(each.rank), each.rank, each.choice);
    };
    own_.clear();
    for (int token = 0; token < static_cast<int>(tokens); ++token) {
      if (masks_tokens && element_of<std::uint8_t>(mask, token) == 0) continue;
      const std::size_t first = own_.size();
      for (int choice = 0; choice < static_cast<int>(top_k); ++choice) {
        const std::size_t at = token * top_k + choice;
        if (mask.count != 0 && !masks_tokens && element_of<std::uint8_t>(mask, at) == 0) continue;
        const std::int64_t id = ids.type == DataType::int32 ? element_of<std::int32_t>(ids, at)
                                                            : element_of<std::int64_t>(ids, at);
        if (static_cast<std::size_t>(id) >= arguments_->experts.count) {
          check.refuse("token {} chose expert {}, which is out of range: the experts are 0 to {}",
                       token, id, arguments_->experts.count - 1);
        }
        const int rank = placement.rank_of(static_cast<int>(id));
        own_.push_back({token, rank, static_cast<int>(id) - placement.first_on(rank), choice});
      }
      if (own_.size() == first && top_k != 0) continue;
      for (int shared = 0; shared < placement.shared_count(); ++shared) {
        own_.push_back({token, placement.shared_rank(shared, setting.tree.rank()), 0,
                        static_cast<int>(top_k)});
      }
      std::ranges::sort(std::span(own_).subspan(first), {}, order);
    }
  }

  std::span<Assignment> assignments_of(int source) const {
    const std::size_t first = result_->starts[source];
    return std::span(result_->assignments).subspan(first, result_->starts[source + 1] - first);
  }

  // Each message has all of a host's assignments, since the agreement has counted only those.
  std::size_t bytes_for(const TokenRange& range, Recipients recipients) const override {
    const bool is_own = range.role == TreeRole::source;
    return sizeof(Assignment) *
           (is_own ? per_host_[recipients.host] : assignments_of(range.source).size());
  }
  void write(const TokenRange& range, const std::byte* message, Recipients recipients,
             std::byte* to) override {
    if (range.role != TreeRole::source) {
      std::memcpy(to, message, bytes_for(range, recipients));
      return;
    }
    for (const Assignment& each : own_) {
      if (setting.tree.host_of(each.rank) != recipients.host) continue;
      std::memcpy(to, &each, sizeof(each));
      to += sizeof(each);
    }
  }
  void deliver(const TokenRange& range, const std::byte* message) override {
    const std::span<Assignment> place = assignments_of(range.source);
    if (range.role != TreeRole::source) std::memcpy(place.data(), message, place.size_bytes());
  }

  // Later messages leave out what only their sender needs.
  void drop_parents_assignments() {
    std::size_t kept = 0;
    for (int source = 0; source < setting.tree.size(); ++source) {
      const std::span<const Assignment> all = assignments_of(source);
      const int parent = source == setting.tree.rank() ? -1 : setting.tree.parent(source);
      result_->starts[source] = kept;
      for (const Assignment& each : all) {
        if (each.rank != parent) result_->assignments[kept++] = each;
      }
    }
    result_->assignments.resize(result_->starts.back() = kept);
  }

  void number_rows() {
    RoutingTable& result = *result_;
    const int rank = setting.tree.rank();
    const ExpertPlacement placement(arguments_->experts, setting.tree.size());
    result.counts.assign(placement.count_on(rank), 0);
    for (const Assignment& each : result.assignments) {
      if (each.rank == rank) ++result.counts[each.expert];
    }
    next_row_.assign(result.counts.size() + 1, 0);
    std::partial_sum(result.counts.begin(), result.counts.end(), next_row_.begin() + 1);
    result.origins.resize(next_row_.back());
    result.rows.resize(result.assignments.size());
    for (int source = 0; source < setting.tree.size(); ++source) {
      for (std::size_t at = result.starts[source]; at < result.starts[source + 1]; ++at) {
        const Assignment& each = result.assignments[at];
        if (each.rank != rank) continue;
        result.rows[at] = next_row_[each.expert]++;
        result.origins[result.rows[at]] = {source, each.token, each.choice};
      }
    }
    result.owner = setting.owner;
    result.call = number_;
    result.expert_count = arguments_->experts.count;
    result.shared_count = placement.shared_count();
    result.holds_shared_expert = rank < arguments_->experts.shared_ranks;
    result.tokens = arguments_->choices.tokens;
    result.top_k = arguments_->choices.top_k;
    result.first_expert = placement.first_on(rank);
  }

  const RouteArguments* arguments_ = nullptr;
  std::uint64_t number_ = 0;
  RoutingTable* result_ = nullptr;
  std::vector<Assignment> own_;
  std::vector<std::size_t> per_host_;
  std::vector<std::size_t> next_row_;  // By local expert.
};

}  // namespace

std::unique_ptr<RoutedOp> make_route(const MoeSetting& setting) {
  return std::make_unique<Route>(setting);
}

}  // namespace shoal::detail
