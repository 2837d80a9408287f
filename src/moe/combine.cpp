// `combine`: the weights go down each source's tree, and sums come up it. For each token a rank
// sends its parent one row: the weighted sum of all the rows at or below it, in float32. A lone row
// is sent as it is, and weighed further up. So nothing is rounded to 16 bits on the way.
#include <algorithm>
#include <cstring>

#include "kernels/weighted_sum.hpp"
#include "moe/checks.hpp"
#include "moe/routed_op.hpp"

namespace shoal::detail {
namespace {

class WeightFlow final : public DownwardFlow {
 public:
  using DownwardFlow::DownwardFlow;

  // Without `given`, each weight is 1.
  void start(const RoutingTable& routing, const std::byte* given) {
    given_ = given;
    weights_.reserve(routing.assignments.size());
    begin(routing, (routing.top_k + routing.shared_count) * sizeof(float));
  }
  // By assignment. A leaf has them at least for its own experts.
  const float* weights() const { return weights_.data(); }

 private:
  float* weights_of(const TokenRange& range) const {
    return weights_.data() + (range.assignments.data() - table->assignments.data());
  }

  std::size_t bytes_for(const TokenRange& range, Recipients recipients) const override {
    return sizeof(float) * std::ranges::count_if(range.assignments, [&](const Assignment& each) {
             return setting.tree.includes(recipients, each.rank);
           });
  }
  const std::byte* prepare(const TokenRange& range) override {
    float* to = weights_of(range);
    for (const Assignment& each : range.assignments) {
      const auto choice = static_cast<std::size_t>(each.choice);
      *to = 1;
      if (given_ != nullptr && choice < table->top_k)
        std::memcpy(to, given_ + (each.token * table->top_k + choice) * sizeof(float),
                    sizeof(float));
      ++to;
    }
    return reinterpret_cast<const std::byte*>(weights_of(range));
  }
  void write(const TokenRange& range, const std::byte* message, Recipients recipients,
             std::byte* to) override {
    for (const Assignment& each : range.assignments) {
      if (setting.tree.includes(recipients, each.rank)) {
        std::memcpy(to, message, sizeof(float));
        to += sizeof(float);
      }
      message += sizeof(float);
    }
  }
  void deliver(const TokenRange& range, const std::byte* message) override {
    if (range.role != TreeRole::source)
      std::memcpy(weights_of(range), message, range.assignments.size() * sizeof(float));
  }

  const std::byte* given_ = nullptr;
  Workspace<float> weights_;
};

class Combine final : public RoutedOp, private Flow {
 public:
  explicit Combine(const MoeSetting& setting) : Flow(setting), weight_flow_(setting) {}

  CommonArguments common_arguments(const Call& call) const override {
    const auto& arguments = std::get<CombineArguments>(*call.fusion);
    return row_arguments(arguments.routing, arguments.hidden, call.in.type);
  }
  std::string describe(const CommonArguments& arguments) const override {
    return describe_rows(arguments);
  }

  std::span<const std::size_t> start(const Call& call, std::uint64_t /*number*/) override {
    const auto& arguments = std::get<CombineArguments>(*call.fusion);
    const ArgumentChecker check("combine", call.in.type);
    check.need_floats();
    routing_ = &checked_table(check, arguments.routing, setting);
    check_buffers(check, call, arguments);
    rows_ = static_cast<const std::byte*>(call.in.data);
    out_ = static_cast<std::byte*>(call.out.data);
    weights_ = arguments.weights;
    addend_ = arguments.addend;
    hidden_ = arguments.hidden;
    row_bytes_ = hidden_ * size_of(call.in.type);
    add_ = best_weighted_sum(call.in.type);
    return {};
  }

  Flow* next_flow(int finished_flows, const Agreement& /*agreement*/) override {
    if (finished_flows == 2 || hidden_ == 0) return nullptr;
    if (finished_flows == 0) {
      const void* const given = weights_.count == 0 ? nullptr : weights_.data;
      weight_flow_.start(*routing_, static_cast<const std::byte*>(given));
      return &weight_flow_;
    }
    begin(*routing_, hidden_ * sizeof(float));
    return this;
  }

 private:
  struct Child {
    std::size_t bytes = 0;
    MessageReceiver receiver;
    const std::byte* next = nullptr;  // The row of its message that is to be added next.
  };
  struct RoleState {
    std::vector<Child> children;  // By rank.
    std::vector<int> senders;     // The children that have a message for this range.
    MessageSender sender;
    std::size_t bytes = 0;  // For the parent.
  };

  void check_buffers(const ArgumentChecker& check, const Call& call,
                     const CombineArguments& arguments) const {
    const auto& [routing, hidden, given_weights, given_addend] = arguments;
    const DataType type = call.in.type;
    const std::size_t count = routing_->origins.size();
    const std::size_t tokens = routing_->tokens;
    const Argument rows =
        typed(check, "rows", leading_rows(call.in, count, hidden), type, count, hidden);
    const Argument weights = typed(check, "weights", given_weights, DataType::float32,
                                   given_weights.count == 0 ? 0 : tokens, routing_->top_k);
    const Argument out = typed(check, "out", call.out, type, tokens, hidden);
    const Argument addend = typed(check, "addend", given_addend,
                                  given_addend.type == DataType::float32 ? DataType::float32 : type,
                                  given_addend.count == 0 ? 0 : tokens, hidden);
    check.apart(out, {rows, weights});
    if (addend.begin() != out.begin() || addend.end() != out.end()) check.apart(out, {addend});
  }

  std::size_t bytes_of(std::size_t rows) const {
    return rows > 1 ? hidden_ * sizeof(float) : rows * row_bytes_;
  }
  // A leaf also knows of its neighbours' assignments, for which it has no rows.
  std::span<const Assignment> at_or_below(TreeRole role, std::span<const Assignment> token) const {
    if (!RelayTree::is_leaf(role)) return token;
    const auto first = std::ranges::lower_bound(token, setting.tree.rank(), {}, &Assignment::rank);
    return {first, std::ranges::upper_bound(token, setting.tree.rank(), {}, &Assignment::rank)};
  }
  // Calls `visit(rank, assignments)` for this rank and for each child, if they have any.
  template <class Visit>
  void for_each_branch(std::span<const Assignment> token, Visit visit) const {
    const auto branch = [&](const Assignment& each) { return setting.tree.next_hop(each.rank); };
    for_each_run(token, branch,
                 [&](std::span<const Assignment> run) { visit(branch(run[0]), run); });
  }

  void plan_messages(const TokenRange& range, RoleState& state) const {
    if (!RelayTree::is_leaf(range.role)) state.children.resize(setting.tree.size());
    for (const int child : state.senders) state.children[child].bytes = 0;
    state.senders.clear();
    state.bytes = 0;
    for_each_token(range.assignments, [&](std::span<const Assignment> token) {
      token = at_or_below(range.role, token);
      state.bytes += bytes_of(token.size());
      for_each_branch(token, [&](int rank, std::span<const Assignment> branch) {
        if (rank == setting.tree.rank()) return;
        if (state.children[rank].bytes == 0) state.senders.push_back(rank);
        state.children[rank].bytes += bytes_of(branch.size());
      });
    });
    for (const int rank : state.senders) {
      Child& child = state.children[rank];
      child.receiver.expect(RelayTree::hop_to_children(range.role), rank, child.bytes);
    }
  }

  // Lists the rows of one token's sum in `terms_`, in the order of their assignments.
  void list_terms(std::span<const Assignment> token, RoleState& state) {
    terms_.clear();
    for_each_branch(token, [&](int rank, std::span<const Assignment> branch) {
      const std::size_t first = index_of(branch.front());
      const float* const weights = weight_flow_.weights();
      if (rank == setting.tree.rank()) {
        for (std::size_t at = first; at < first + branch.size(); ++at) {
          terms_.push_back({rows_ + table->rows[at] * row_bytes_, weights[at], false});
        }
        return;
      }
      const std::byte*& next = state.children[rank].next;
      const bool is_sum = branch.size() > 1;
      terms_.push_back({next, is_sum ? 1 : weights[first], is_sum});
      next += bytes_of(branch.size());
    });
  }

  void write_message(const TokenRange& range, RoleState& state, std::byte* to) {
    for_each_token(range.assignments, [&](std::span<const Assignment> token) {
      token = at_or_below(range.role, token);
      list_terms(token, state);
      if (token.size() == 1) setting.kernels.copy(terms_[0].data, to, row_bytes_, Stores::cached);
      if (token.size() > 1) add_({terms_, to, /*is_wide=*/true, hidden_});
      to += bytes_of(token.size());
    });
  }

  void write_output(const TokenRange& range, RoleState& state) {
    std::span<const Assignment> rest = range.assignments;
    const std::size_t end = std::min(range.end_token, table->tokens);
    for (std::size_t token = range.first_token; token < end; ++token) {
      std::size_t count = 0;
      while (count < rest.size() && static_cast<std::size_t>(rest[count].token) == token) ++count;
      list_terms(rest.first(count), state);
      rest = rest.subspan(count);
      if (addend_.count != 0) {
        const auto* const first = static_cast<const std::byte*>(addend_.data);
        terms_.push_back({first + token * hidden_ * size_of(addend_.type), 1,
                          addend_.type == DataType::float32});
      }
      add_({terms_, out_ + token * row_bytes_, /*is_wide=*/false, hidden_});
    }
  }

  int run(const TokenRange& range, bool is_resumed) override {
    RoleState& state = states_[static_cast<int>(range.role)];
    if (!is_resumed) plan_messages(range, state);
    for (const int rank : state.senders) {
      Child& child = state.children[rank];
      child.next = child.receiver.poll(setting.channels);
      if (child.next == nullptr) return rank;
    }
    if (range.role == TreeRole::source) {
      write_output(range, state);
    } else if (state.bytes != 0) {
      const int parent = setting.tree.parent(range.source);
      const auto write = [&](std::byte* to) { write_message(range, state, to); };
      const int blocker = state.sender.send(setting.channels, RelayTree::hop_to_parent(range.role),
                                            {&parent, 1}, state.bytes, write);
      if (blocker != finished) return blocker;
    }
    for (const int rank : state.senders) state.children[rank].receiver.release(setting.channels);
    return finished;
  }

  WeightFlow weight_flow_;
  const RoutingTable* routing_ = nullptr;
  const std::byte* rows_ = nullptr;
  std::byte* out_ = nullptr;
  Input weights_;
  Input addend_;
  std::size_t hidden_ = 0;
  std::size_t row_bytes_ = 0;
  WeightedSumKernel add_ = nullptr;
  std::array<RoleState, tree_role_count> states_;
  std::vector<WeightedRow> terms_;
};

}  // namespace

std::unique_ptr<RoutedOp> make_combine(const MoeSetting& setting) {
  return std::make_unique<Combine>(setting);
}

}  // namespace shoal::detail
