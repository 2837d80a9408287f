// `infer` and `register_rule`: the rules by operator name, and the cache of plans.
#include <bit>
#include <map>
#include <mutex>
#include <unordered_map>

#include "layout/plan.hpp"
#include "layout/reshaping.hpp"
#include "layout/rules/rules.hpp"
#include "layout/text.hpp"

namespace shoal {

using namespace layouts;

namespace {

using SharedPlan = std::shared_ptr<const OperatorPlan>;
using SharedWriter = std::shared_ptr<const RuleWriter>;

// The arguments of `infer`.
struct PlanKey {
  std::string_view op;
  std::span<const TensorSpec> inputs;
  const OperatorArguments& arguments;
  Policy policy;
};

std::uint64_t hash_of(const PlanKey& key) {
  auto hash = static_cast<std::uint64_t>(key.policy);
  const auto add = [&](std::uint64_t word) {
    hash = (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15;
  };
  const std::hash<std::string_view> hash_text;
  add(hash_text(key.op));
  for (const TensorSpec& input : key.inputs) {
    add(input.layout.hash() + static_cast<int>(input.type));
    for (const std::int64_t length : input.shape) add(length);
  }
  for (const auto& [name, value] : key.arguments) {
    add(hash_text(name) + value.index());
    if (const auto* integer = std::get_if<std::int64_t>(&value)) add(*integer);
    if (const auto* flag = std::get_if<bool>(&value)) add(*flag ? 1 : 2);
    if (const auto* real = std::get_if<double>(&value)) add(std::bit_cast<std::uint64_t>(*real));
    if (const auto* text = std::get_if<std::string>(&value)) add(hash_text(*text));
    if (const auto* list = std::get_if<Extents>(&value)) {
      for (const std::int64_t each : *list) add(each);
    }
  }
  return hash;
}

// The rest of the key, the operator and the inputs, is in the plan itself.
struct CachedPlan {
  bool matches(const PlanKey& key) const {
    return policy == key.policy && plan->op == key.op && arguments == key.arguments &&
           std::ranges::equal(key.inputs, plan->inputs, {}, {}, &Redistribution::from);
  }

  OperatorArguments arguments;
  Policy policy = Policy::strict;
  SharedPlan plan;
};

// A user's writer may take locks of its own, so none is called or destroyed under the mutex.
class RuleRegistry {
 public:
  // Never destroyed: threads may infer during exit, and a writer may be a Python object.
  static RuleRegistry& shared() {
    static RuleRegistry& registry = *new RuleRegistry;
    return registry;
  }

  SharedWriter find(std::string_view op) {
    const std::lock_guard lock(mutex_);
    const auto found = writers_.find(op);
    return found == writers_.end() ? nullptr : found->second;
  }

  void add(std::string_view op, SharedWriter writer) {
    const std::lock_guard lock(mutex_);
    writers_[std::string(op)].swap(writer);
    young_.clear();
    old_.clear();
  }

  std::vector<std::string> names() {
    const std::lock_guard lock(mutex_);
    std::vector<std::string> all;
    all.reserve(writers_.size());
    for (const auto& entry : writers_) all.push_back(entry.first);
    return all;
  }

  SharedPlan find_plan(const PlanKey& key, std::uint64_t hash) {
    const std::lock_guard lock(mutex_);
    auto found = young_.find(hash);
    if (found == young_.end()) {
      auto node = old_.extract(hash);
      if (!node) return nullptr;
      make_room();
      found = young_.insert(std::move(node)).position;
    }
    return found->second.matches(key) ? found->second.plan : nullptr;
  }

  void cache_plan(std::uint64_t hash, CachedPlan entry, const SharedWriter& writer) {
    const std::lock_guard lock(mutex_);
    if (writer && writers_[entry.plan->op] != writer) return;  // The rule was replaced meanwhile.
    make_room();
    young_[hash] = std::move(entry);
  }

 private:
  RuleRegistry() {
    for (const auto table :
         {arithmetic_rules, indexing_rules, row_rules, shape_rules, window_rules}) {
      for (const BuiltInRule& rule : table()) add_built_in(rule);
    }
  }

  void add_built_in(const BuiltInRule& rule) {
    const auto writer = std::make_shared<const RuleWriter>(
        [rule](std::span<const Extents> shapes, const OperatorArguments& arguments) {
          if (rule.write == nullptr) return std::string(rule.text);
          return rule.write({shapes, arguments}, rule.text);
        });
    for (Scanner names("names", rule.names); !names.at_end();) writers_[names.name()] = writer;
  }

  // The cache approximates LRU with two generations. A hit moves a plan to `young_`. When that is
  // full it replaces `old_`, whose plans are dropped.
  void make_room() {
    constexpr std::size_t generation = 4096;
    if (young_.size() < generation) return;
    old_.swap(young_);
    young_.clear();
  }

  std::mutex mutex_;
  std::map<std::string, SharedWriter, std::less<>> writers_;
  std::unordered_map<std::uint64_t, CachedPlan> young_;
  std::unordered_map<std::uint64_t, CachedPlan> old_;
};

// Without a writer, the rule is among the arguments.
OperatorPlan infer_uncached(const PlanKey& key, const SharedWriter& writer) {
  if (key.inputs.empty()) refuse("it needs a tensor with a layout, but was given none.");
  std::vector<Extents> shapes;
  for (const TensorSpec& input : key.inputs) {
    input.check();
    const Mesh& first = key.inputs[0].layout.mesh();
    if (input.layout.mesh() != first) {
      refuse("input {} is on the mesh {}, but input 0 is on {}. All must be on one mesh.",
             shapes.size(), to_string(input.layout.mesh()), to_string(first));
    }
    shapes.push_back(input.shape);
  }
  const OperatorCall call{shapes, key.arguments};
  std::string text = writer ? (*writer)(shapes, key.arguments) : call.word("rule", "");
  const BoundRule rule = bind_rule(parse_rule(text), call);
  OperatorPlan plan = choose_plan(rule, key.inputs, key.policy);
  plan.op = key.op;
  if (key.policy == Policy::automatic) keep_reshape_local(plan);
  plan.rule = std::move(text);
  return plan;
}

}  // namespace

std::shared_ptr<const OperatorPlan> infer(std::string_view op, std::span<const TensorSpec> inputs,
                                          const OperatorArguments& arguments, Policy policy) {
  RuleRegistry& registry = RuleRegistry::shared();
  const PlanKey key{op, inputs, arguments, policy};
  const std::uint64_t hash = hash_of(key);
  SharedPlan plan = registry.find_plan(key, hash);
  if (plan) return plan;
  const bool has_own = OperatorCall{{}, arguments}.find("rule") != nullptr;
  const SharedWriter writer = has_own ? nullptr : registry.find(op);
  if (!writer && !has_own)
    refuse("there is no rule for the operator \"{}\". register_rule adds one.", op);
  try {
    plan = std::make_shared<const OperatorPlan>(infer_uncached(key, writer));
  } catch (const LayoutError& error) {
    refuse("{}: {}", op, error.what());
  }
  registry.cache_plan(hash, {arguments, policy, plan}, writer);
  return plan;
}

void register_rule(std::string_view op, std::string_view text) {
  parse_rule(text);
  register_rule(op, [text = std::string(text)](std::span<const Extents>, const OperatorArguments&) {
    return text;
  });
}

void register_rule(std::string_view op, RuleWriter writer) {
  if (op.empty() || !writer) refuse("register_rule needs an operator's name and a rule.");
  RuleRegistry::shared().add(op, std::make_shared<const RuleWriter>(std::move(writer)));
}

bool has_rule(std::string_view op) { return RuleRegistry::shared().find(op) != nullptr; }

std::vector<std::string> rule_names() { return RuleRegistry::shared().names(); }

std::string_view to_string(Policy policy) {
  return policy == Policy::strict ? "strict" : policy == Policy::merge ? "merge" : "auto";
}

Policy parse_policy(std::string_view name) {
  for (const Policy policy : {Policy::strict, Policy::merge, Policy::automatic}) {
    if (name == to_string(policy)) return policy;
  }
  refuse("unknown policy \"{}\". The policies are strict, merge and auto.", name);
}

}  // namespace shoal
