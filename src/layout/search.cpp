// Finds the cheapest plan for any rule, by trying the shardings that the inputs give its factors.
#include "layout/plan.hpp"
#include "layout/text.hpp"

namespace shoal::layouts {
namespace {

// A merge keeps the user's layout, so resharding in its place must save at least this many bytes.
constexpr std::int64_t min_saving = 4096;

bool overlap(const Axes& a, const Axes& b) { return std::ranges::find_first_of(a, b) != a.end(); }

const Redistribution::Step* first_collective(const Redistribution& redistribution) {
  for (const Redistribution::Step& step : redistribution.steps) {
    if (step.collective) return &step;
  }
  return nullptr;
}

// What reduce-scattering the partial outputs will cost later.
std::int64_t deferred_reduction_bytes(const OperatorPlan& plan) {
  std::int64_t bytes = 0;
  for (const TensorSpec& output : plan.outputs) {
    const Mesh& mesh = output.layout.mesh();
    const int members = shard_count(mesh, output.layout.partial_axes());
    const auto local =
        static_cast<std::int64_t>(output.local_count(mesh.ranks()[0]) * size_of(output.type));
    bytes += local - local / members;
  }
  return bytes;
}

class PlanSearch {
 public:
  PlanSearch(const BoundRule& rule, std::span<const TensorSpec> inputs, bool may_move)
      : rule_(rule), inputs_(inputs), may_move_(may_move), shardings_(rule.factors.size()) {
    for (int input = 0; input < count_of(inputs); ++input) {
      for (int dimension = 0; dimension < count_of(inputs[input].shape); ++dimension) {
        add_candidate(input, dimension);
      }
    }
  }

  std::optional<OperatorPlan> cheapest() {
    assign(0, {});
    return std::move(best_);
  }

 private:
  struct FactorShardings {
    int factor;
    std::vector<Sharding> shardings;
  };

  void add_candidate(int input, int dimension) {
    const auto [own, stride] = rule_.inputs[input][dimension];
    const int factor = rule_.leader_of(own);
    Sharding sharding = factor_sharding(inputs_[input], dimension, stride);
    for (const int axis : sharding.axes) {
      if (!has(sharded_, axis)) sharded_.push_back(axis);
      if (factor >= 0 && rule_.factors[factor].role.kind == Role::merge) merged_.push_back(axis);
    }
    if (sharding.axes.empty() || factor < 0 || rule_.factors[factor].role.kind == Role::whole)
      return;
    if (factor != own || (!sharding.segments.empty() && !rule_.factors[factor].allows_segments)) {
      sharding = {sharding.axes};
    }
    auto options = std::ranges::find(options_, factor, &FactorShardings::factor);
    if (options == options_.end()) options = options_.insert(options, {factor, {}});
    if (!has(options->shardings, sharding)) options->shardings.push_back(std::move(sharding));
  }

  // Keeping a sharding is tried before dropping it, so a plan that costs nothing comes early.
  void assign(int next, const Axes& used) {
    if (best_ && best_->collectives.empty()) return;
    if (next == count_of(options_)) {
      try_partials(used, 0);
      if (may_move_) try_other_dimensions(used);
      return;
    }
    const FactorShardings& options = options_[next];
    for (const Sharding& sharding : options.shardings) {
      if (overlap(sharding.axes, used)) continue;
      Axes more = used;
      for (const int axis : sharding.axes) more.push_back(axis);
      shardings_[options.factor] = sharding;
      assign(next + 1, more);
    }
    shardings_[options.factor] = {};
    assign(next + 1, used);
  }

  // A mesh axis that can no longer shard its dimension may shard another, since an all-to-all moves
  // fewer bytes than an all-gather.
  void try_other_dimensions(const Axes& used) {
    const Axes unassigned = without(sharded_, used);
    for (int factor = 0; factor < count_of(rule_.factors) && !unassigned.empty(); ++factor) {
      if (rule_.factors[factor].role.kind != Role::free) continue;
      const Sharding before = shardings_[factor];
      shardings_[factor] = {before.axes};
      for (const int axis : unassigned) shardings_[factor].axes.push_back(axis);
      // Fewer indices than shards would leave ranks idle.
      if (rule_.factors[factor].length >=
          shard_count(inputs_[0].layout.mesh(), shardings_[factor].axes)) {
        try_partials(sharded_, overlap(unassigned, merged_) ? min_saving : 0);
      }
      shardings_[factor] = before;
    }
  }

  void try_partials(const Axes& used, std::int64_t penalty) {
    for (const Linearity& linear : rule_.linear) {
      Assignment assignment = keeping_partials(linear, used);
      if (!assignment.partial_axes.empty()) consider(std::move(assignment), penalty);
    }
    consider({shardings_}, penalty);
  }

  // The current shardings, with the partial values of `linear`'s inputs left unreduced on every
  // axis that is not `taken`.
  Assignment keeping_partials(const Linearity& linear, Axes taken) const {
    Assignment assignment{shardings_, linear.inputs};
    for (const int input : linear.inputs) {
      for (const int axis : sharded_axes(inputs_[input].layout)) taken.push_back(axis);
    }
    std::optional<Reduce> op = linear.op;
    for (const int input : linear.inputs) {
      const Layout& layout = inputs_[input].layout;
      // The sum of bools is their "or", in which arithmetic is not linear.
      if (op == Reduce::sum && linear.op && inputs_[input].type == DataType::boolean) return {};
      if (layout.partial_axes().empty() ||
          op.value_or(layout.partial_op()) != layout.partial_op()) {
        continue;
      }
      assignment.partial_op = *(op = layout.partial_op());
      for (const int axis : layout.partial_axes()) {
        if (!has(taken, axis)) assignment.partial_axes.push_back(axis);
        taken.push_back(axis);
      }
    }
    return assignment;
  }

  void consider(Assignment assignment, std::int64_t penalty) {
    if (best_ && best_->collectives.empty()) return;
    std::optional<OperatorPlan> plan = make_plan(rule_, inputs_, std::move(assignment));
    if (!plan || (!may_move_ && std::ranges::any_of(plan->inputs, first_collective))) return;
    const Cost cost = plan->collectives.empty()
                          ? Cost()
                          : Cost(plan->bytes_received + deferred_reduction_bytes(*plan) + penalty,
                                 plan->collectives.size());
    if (best_ && cost >= best_cost_) return;
    best_ = std::move(plan);
    best_cost_ = cost;
  }

  using Cost = std::pair<std::int64_t, std::size_t>;  // Bytes, then collectives.

  const BoundRule& rule_;
  std::span<const TensorSpec> inputs_;
  bool may_move_;
  std::vector<FactorShardings> options_;
  Axes sharded_;  // The mesh axes that any input is sharded over.
  Axes merged_;   // Those of them that shard a factor with a merge.
  std::vector<Sharding> shardings_;
  std::optional<OperatorPlan> best_;
  Cost best_cost_;
};

std::string mesh_axes(const Mesh& mesh, const Axes& axes) {
  return fmt::format("mesh {} \"{}\"", axes.size() > 1 ? "axes" : "axis", axes_text(mesh, axes));
}

// Under `strict` even an axis of size 1 is refused, so that what passes on one rank passes on many.
void refuse_operator_dimensions(const BoundRule& rule, const TensorSpec& tensor, int input) {
  const Layout& layout = tensor.layout;
  for (int dimension = 0; dimension < count_of(tensor.shape); ++dimension) {
    const Axes& axes = layout.dimensions()[dimension].axes;
    const int factor = rule.leader_of(rule.inputs[input][dimension].factor);
    if (axes.empty() || factor < 0) continue;
    const Role& role = rule.factors[factor].role;
    if (role.kind == Role::free || role.kind == Role::reduce) continue;
    const bool normalised = role.summary == Summary::moments || role.summary == Summary::squares;
    std::vector<Sharding> suggested = layout.dimensions();
    suggested[dimension] = {};
    refuse(
        "{}dimension {} is sharded over {} in input {}, and the policy \"strict\" needs it whole. "
        "Use the policy {}\"auto\", or redistribute the input to [{}] first.",
        normalised ? "normalised " : "", dimension, mesh_axes(layout.mesh(), axes), input,
        role.kind == Role::whole ? "" : "\"merge\" or ",
        to_string(Layout(layout.mesh(), suggested, layout.partial_axes(), layout.partial_op())));
  }
}

std::string reason_to_move(const Redistribution::Step& step) {
  const Layout& layout = step.from.layout;
  if (overlap(step.axes, layout.partial_axes())) {
    return fmt::format("is a partial {} over {}, which cannot pass through here",
                       to_string(layout.partial_op()), mesh_axes(layout.mesh(), step.axes));
  }
  int dimension = 0;
  while (!overlap(step.axes, layout.dimensions()[dimension].axes)) ++dimension;
  return fmt::format("does not fit, since its dimension {} is sharded over {}", dimension,
                     mesh_axes(layout.mesh(), layout.dimensions()[dimension].axes));
}

[[noreturn]] void refuse_to_move(const OperatorPlan& plan, Policy policy) {
  int input = 0;
  while (first_collective(plan.inputs[input]) == nullptr) ++input;
  const Redistribution& move = plan.inputs[input];
  refuse(
      "input {} [{}] {}, and the policy \"{}\" moves no tensor. Use the policy \"auto\", or "
      "redistribute the input to [{}] first.",
      input, to_string(move.from.layout), reason_to_move(*first_collective(move)),
      to_string(policy), to_string(move.to.layout));
}

}  // namespace

OperatorPlan choose_plan(const BoundRule& rule, std::span<const TensorSpec> inputs, Policy policy) {
  for (int input = 0; input < count_of(inputs) && policy == Policy::strict; ++input) {
    refuse_operator_dimensions(rule, inputs[input], input);
  }
  std::optional<OperatorPlan> plan =
      PlanSearch(rule, inputs, policy == Policy::automatic).cheapest();
  // If tensors may move there is always a plan, since everything can be gathered.
  if (!plan) refuse_to_move(*PlanSearch(rule, inputs, true).cheapest(), policy);
  return std::move(*plan);
}

}  // namespace shoal::layouts
