// The plans that `infer` makes, with no rank started. tests/python runs every rule against torch.
#include <algorithm>

#include "layout/samples.hpp"

namespace shoal::test {
namespace {

using Tensors = std::vector<std::pair<Extents, std::string>>;

std::shared_ptr<const OperatorPlan> plan_of(const char* mesh_text, const std::string& op,
                                            const Tensors& tensors,
                                            const OperatorArguments& arguments, Policy policy) {
  const Mesh mesh = Mesh::parse(mesh_text);
  std::vector<TensorSpec> inputs;
  for (const auto& [shape, layout] : tensors) inputs.push_back({shape, mesh.layout(layout)});
  return infer(op, inputs, arguments, policy);
}

// The outputs' layouts and then the collectives, or the refusal.
std::string outcome(const char* mesh, const std::string& op, const Tensors& tensors,
                    const OperatorArguments& arguments = {}, Policy policy = Policy::strict) {
  try {
    const auto plan = plan_of(mesh, op, tensors, arguments, policy);
    std::string text;
    for (const TensorSpec& output : plan->outputs) text += "[" + to_string(output.layout) + "]";
    for (const Collective each : plan->collectives) text += " " + std::string(to_string(each));
    return text;
  } catch (const LayoutError& error) {
    return error.what();
  }
}

std::vector<std::vector<int>> maps_of(const char* mesh, const std::string& op,
                                      const Tensors& tensors, const OperatorArguments& arguments) {
  const auto plan = plan_of(mesh, op, tensors, arguments, Policy::strict);
  std::vector<std::vector<int>> maps;
  for (const TensorSpec& output : plan->outputs) {
    maps.emplace_back();
    for (const std::vector<int>& axes : output.layout.tensor_map())
      maps.back().push_back(axes.at(0));
  }
  return maps;
}

using Maps = std::vector<std::vector<int>>;
constexpr const char* flat = "dp=2, mp=4";
constexpr const char* cube = "dp=2, mp=2, cp=2";

TEST(Inference, StrictTopkGivesTheReferenceCases) {
  EXPECT_EQ(maps_of(flat, "topk", {{{8, 16}, "dp, -"}}, {{"k", 2}}), Maps(2, {1, -1}));
  EXPECT_EQ(maps_of(flat, "topk", {{{8, 16}, "mp, -"}}, {{"k", 2}, {"dim", {}}}), Maps(2, {0, -1}));
  EXPECT_TRUE(contains(outcome(flat, "topk", {{{8, 16}, "dp, mp"}}, {{"k", 2}}),
                       {"topk", "dimension 1 is sharded", "\"mp\"", "\"merge\"", "[dp, -]"}));
  EXPECT_TRUE(contains(outcome(flat, "topk", {{{8, 16}, "-, -"}}, {{"dim", 5}}), {"out of range"}));
}

TEST(Inference, StrictSplitGivesTheReferenceCases) {
  const auto by = [](int dim) {
    return OperatorArguments{{"split_size_or_sections", 2}, {"dim", dim}};
  };
  EXPECT_EQ(maps_of(cube, "split", {{{12, 16, 20}, "mp, -, cp"}}, by(1)), Maps(8, {1, -1, 0}));
  EXPECT_TRUE(contains(outcome(cube, "split", {{{12, 16, 20}, "mp, cp, -"}}, by(0)),
                       {"dimension 0 is sharded"}));
  EXPECT_TRUE(contains(outcome(cube, "split", {{{4, 4}, "-, -"}}, by(5)), {"out of range"}));
  EXPECT_TRUE(
      contains(outcome(cube, "split", {{{4, 4}, "-, -"}}), {"split_size_or_sections is missing"}));
}

TEST(Inference, StrictLayerNormGivesTheReferenceCases) {
  const auto over = [](Extents shape) {
    return OperatorArguments{{"normalized_shape", std::move(shape)}};
  };
  EXPECT_EQ(maps_of("dp=8", "layer_norm", {{{8, 64}, "dp, -"}}, over({64})), Maps(1, {0, -1}));
  EXPECT_EQ(maps_of(flat, "layer_norm", {{{2, 4, 128}, "dp, mp, -"}}, over({128})),
            Maps(1, {1, 0, -1}));
  EXPECT_TRUE(contains(outcome(flat, "layer_norm", {{{8, 64}, "-, mp"}}, over({64})),
                       {"normalised dimension 1 is sharded"}));
  EXPECT_TRUE(contains(outcome(flat, "layer_norm", {{{8, 64}, "dp, mp"}}, over({128, 64, 56})),
                       {"more dimensions than the input"}));
  EXPECT_TRUE(contains(outcome(flat, "layer_norm", {}, over({64})), {"layout"}));
}

TEST(Inference, TakesNumPysNamesAsTorchDoes) {
  EXPECT_EQ(outcome(flat, "sum", {{{8, 16}, "dp, -"}}, {{"axis", 1}, {"keepdims", true}}),
            "[dp, -]");
}

TEST(Inference, ATensorParallelBlockNeedsOneAllReduce) {
  const char* tp = "tp=3";
  const std::string qkv = "-, tp segments(48 48 48)";
  EXPECT_EQ(outcome(tp, "addmm", {{{144}, "-"}, {{5, 48}, "-, -"}, {{48, 144}, qkv}}),
            "[" + qkv + "]");
  EXPECT_EQ(
      outcome(tp, "split", {{{5, 144}, qkv}}, {{"split_size", 48}, {"dim", 1}}, Policy::merge),
      "[-, tp][-, tp][-, tp]");
  EXPECT_EQ(outcome(tp, "cat", Tensors(3, {{5, 48}, "-, tp"}), {{"dim", 1}}, Policy::merge),
            "[" + qkv + "]");
  EXPECT_EQ(outcome(tp, "view", {{{5, 48}, "-, tp"}}, {{"shape", Extents{5, -1, 8}}}),
            "[-, tp, -]");
  EXPECT_EQ(outcome(tp, "attention", Tensors(3, {{6, 5, 8}, "tp, -, -"}), {{"is_causal", true}}),
            "[tp, -, -]");
  EXPECT_EQ(outcome(tp, "flatten", {{{5, 4, 8}, "-, tp, -"}}, {{"start_dim", 1}}),
            "[-, tp cuts(16 32)]");
  const auto linear = plan_of(tp, "linear", {{{5, 48}, "-, tp"}, {{48, 48}, "-, tp"}, {{48}, "-"}},
                              {}, Policy::strict);
  EXPECT_EQ(to_string(linear->inputs[2].to.layout), "-; sum(tp)");
  const Tensors partial = {{{5, 48}, to_string(linear->outputs[0].layout)}};
  EXPECT_EQ(outcome(tp, "add", {partial[0], {{5, 48}, "-, -"}}), "[-, -; sum(tp)]");
  EXPECT_EQ(outcome(tp, "gelu", partial, {}, Policy::automatic), "[-, -] all_reduce");
  for (const char* op : {"gelu", "abs", "add", "to"}) {
    EXPECT_TRUE(contains(outcome(tp, op, partial, {}, Policy::merge),
                         {"partial sum", "\"tp\"", "\"auto\""}));
  }
}

TEST(Inference, AutoTakesTheCheaperOfMergingAndMoving) {
  const Tensors logits = {{{8, 50257}, "-, tp"}};
  const auto bytes = [&](std::int64_t k, Policy policy) {
    return plan_of("tp=2", "topk", logits, {{"k", k}}, policy)->bytes_received;
  };
  EXPECT_EQ(bytes(50, Policy::automatic), 8 * 50 * 12);
  EXPECT_EQ(bytes(50000, Policy::merge), 8 * 25129 * 12);
  EXPECT_EQ(bytes(50000, Policy::automatic), 4 * 25129 * 4);
  EXPECT_EQ(outcome("tp=2", "sort", {{{8, 64}, "-, tp"}}, {}, Policy::automatic),
            "[tp, -][tp, -] all_to_all");
  EXPECT_TRUE(contains(outcome("tp=2", "sort", logits, {}, Policy::merge),
                       {"dimension 1 is sharded", "moves no tensor"}));
  // The smaller operand is the one to move, even if only the order of its axes is wrong.
  EXPECT_EQ(outcome(cube, "mul", {{{8}, "mp+dp"}, {{64, 8}, "-, dp+mp"}}, {}, Policy::automatic),
            "[-, dp+mp] all_to_all_v");
}

// A shape with as many elements: the same prime factors, in random dimensions.
Extents reshaped(LayoutRandom& random, const Extents& shape) {
  Extents other(1 + random.below(4), 1);
  for (std::int64_t length : shape) {
    if (length == 0) other[0] = 0;
    for (int prime = 2; length > 1; ++prime) {
      for (; length % prime == 0; length /= prime)
        other[random.below(static_cast<std::int64_t>(other.size()))] *= prime;
    }
  }
  return other;
}

TEST(Inference, HeadsStayOnTheirRanksWhenJoinedWithTheBatch) {
  const Mesh tp({2}, {"tp"});
  const Mesh grid({2, 2}, {"dp", "tp"});
  const auto there_and_back = [](const Mesh& mesh, const std::string& text) {
    const TensorSpec x{{2, 3, 5}, mesh.layout(text)};
    const auto there = infer("reshape", {&x, 1}, {{"shape", Extents{6, 5}}});
    const auto back = infer("view", there->outputs, {{"shape", x.shape}});
    EXPECT_TRUE(there->collectives.empty() && back->collectives.empty());
    EXPECT_EQ(to_string(back->outputs[0].layout), text);
    return to_string(there->outputs[0].layout);
  };
  EXPECT_EQ(there_and_back(tp, "-, tp, -"), "tp segments(3 3), -");
  EXPECT_EQ(there_and_back(grid, "dp, tp, -"), "dp+tp, -");
}

TEST(Inference, ReshapeAndSliceLeaveEachElementOnItsRank) {
  LayoutRandom random(3);
  for (const Mesh& mesh : sample_meshes()) {
    for (int round = 0; round < 200; ++round) {
      const Extents shape = random.shape(random.below(4));
      const TensorSpec x{shape, random.layout(mesh, shape)};
      const auto reshape = infer("reshape", {&x, 1}, {{"shape", reshaped(random, shape)}});
      const TensorSpec line{{23}, random.layout(mesh, {23})};
      const auto slice = infer("slice", {&line, 1},
                               {{"start", random.below(30) - 15},
                                {"end", random.below(30)},
                                {"step", 1 + random.below(3)}});
      for (const int rank : mesh.ranks()) {
        ASSERT_EQ(positions_of(reshape->inputs[0].to, rank),
                  positions_of(reshape->outputs[0], rank))
            << to_string(*reshape);
        const std::vector<std::int64_t> held = positions_of(slice->inputs[0].to, rank);
        const OperatorPlan::Range local = slice->local_range(0, rank);
        std::vector<std::int64_t> taken;
        for (std::int64_t i = local.start; i < local.stop; i += local.step)
          taken.push_back(held.at(i));
        std::vector<std::int64_t> wanted = positions_of(slice->outputs[0], rank);
        for (std::int64_t& index : wanted) index = slice->ranges[0].start + index * local.step;
        ASSERT_EQ(taken, wanted) << to_string(*slice);
      }
    }
  }
}

TEST(Inference, EveryRuleKeepsToItsPolicyOrRefusesAnyArguments) {
  const std::vector<Mesh> meshes = sample_meshes();
  LayoutRandom random(5);
  for (const std::string& op : rule_names()) {
    int planned = 0;
    for (int round = 0; round < 30 || (planned < 3 && round < 30000); ++round) {
      const Mesh mesh = random.among(meshes);
      const std::int64_t length = 1 + random.below(4);
      std::vector<TensorSpec> inputs;
      for (int count = random.among<int>({1, 1, 2, 2, 3, 4}); count > 0; --count) {
        const Extents shape = random.below(4) == 0
                                  ? random.shape(random.below(4))
                                  : Extents(random.below(round < 300 ? 4 : 6), length);
        inputs.push_back({shape, random.layout(mesh, shape, {Reduce::sum, Reduce::max})});
      }
      OperatorArguments arguments = {
          {"equation",
           random.among<std::string>({"ij,jk", "...i,i->...", "ii", "i...j->", "a.", ""})}};
      for (const char* name : {"stride", "padding", "dilation", "groups", "ord", "ceil_mode"}) {
        if (random.below(4) == 0)
          arguments.emplace_back(name,
                                 random.among<std::int64_t>({0, 2, -1, INT64_MAX, INT64_MIN}));
      }
      for (const char* name : {"dim",        "dims",    "dim0",  "dim1",        "k",
                               "keepdim",    "chunks",  "start", "length",      "step",
                               "index",      "size",    "sizes", "split_size",  "normalized_shape",
                               "enable_gqa", "repeats", "pad",   "kernel_size", "output_size"}) {
        arguments.emplace_back(
            name, random.among<OperatorArgument>(
                      {{}, 0, 1, -1, length, INT64_MAX, INT64_MIN, Extents{length, -1}}));
      }
      std::int64_t least = 0;
      for (const Policy policy : {Policy::automatic, Policy::merge, Policy::strict}) {
        try {
          const auto plan = infer(op, inputs, arguments, policy);
          for (const TensorSpec& output : plan->outputs)
            EXPECT_NO_THROW(output.check()) << to_string(*plan);
          if (policy == Policy::automatic) least = plan->bytes_received;
          planned += policy == Policy::automatic ? 1 : 0;
          EXPECT_LE(least, plan->bytes_received) << to_string(*plan);
          EXPECT_TRUE(policy != Policy::strict || plan->collectives.empty()) << to_string(*plan);
        } catch (const LayoutError&) {
          break;
        }
      }
    }
    EXPECT_GE(planned, 3) << op << ": are its arguments among the names that this test tries?";
  }
}

TEST(Inference, BadArgumentsAreRefusedWithTheCause) {
  const Tensors x = {{{4, 6}, "dp, -"}};
  EXPECT_TRUE(contains(outcome(flat, "fft", x), {"no rule", "\"fft\""}));
  EXPECT_TRUE(contains(outcome(flat, "topk", x, {{"k", 1.5}}), {"k must be an integer"}));
  EXPECT_TRUE(contains(outcome(flat, "split", x, {{"split_sizes", Extents{1, 2}}}), {"sum to 4"}));
  EXPECT_TRUE(contains(outcome(flat, "split", x, {{"split_size", 0}}), {"must be positive"}));
  EXPECT_TRUE(
      contains(outcome(flat, "matmul", {x[0], x[0]}), {"dimension 0 of input 1", "must have 6"}));
  EXPECT_TRUE(contains(outcome(flat, "add", {x[0], {{5}, "-"}}), {"does not broadcast"}));
  EXPECT_TRUE(contains(outcome(flat, "reshape", x, {{"shape", Extents{5, -1}}}), {"24 elements"}));
  EXPECT_TRUE(contains(outcome(flat, "sum", x, {{"dim", Extents{1, -1}}}), {"repeated"}));
  const std::vector<TensorSpec> apart = {{{4}, Mesh::parse("x=2").layout("x")},
                                         {{4}, Mesh::parse("y=2").layout("y")}};
  EXPECT_TRUE(throws([&] { infer("add", apart); }, {}, {"one mesh"}));
}

TEST(Inference, ARuleAmongTheArgumentsHoldsForThatCallAlone) {
  const Tensors x = {{{4, 6}, "dp, -"}};
  EXPECT_EQ(outcome(flat, "fft", x, {{"rule", std::string("a b -> b a")}}), "[-, dp]");
  EXPECT_EQ(outcome(flat, "neg", x, {{"rule", std::string("a b -> b a")}}), "[-, dp]");
  EXPECT_EQ(outcome(flat, "neg", x), "[dp, -]");
  EXPECT_FALSE(has_rule("fft"));
}

TEST(Inference, AUsersRuleIsInferredAndReplacesCachedPlans) {
  isolated([] {
    const Tensors inputs = {{{8, 6}, "dp, mp"}, {{6}, "-"}};
    register_rule("mine", "... k, k -> ...     k: sum");
    const auto first = plan_of(flat, "mine", inputs, {}, Policy::strict);
    EXPECT_EQ(to_string(first->outputs[0].layout), "dp; sum(mp)");
    EXPECT_EQ(plan_of(flat, "mine", inputs, {}, Policy::strict), first);
    register_rule("mine", "... k, k -> ...");
    EXPECT_TRUE(contains(outcome(flat, "mine", inputs), {"dimension 1 is sharded"}));

    register_rule("heads", "b (h d) -> b h d");
    EXPECT_EQ(outcome(flat, "heads", {{{2, 32}, "-, mp"}}, {{"d", 8}}), "[-, mp, -]");
    register_rule("best", "... v -> ... k, ... k   v: merge(best k)");
    EXPECT_EQ(outcome(flat, "best", {inputs[0]}, {{"k", 1}}, Policy::merge),
              "[dp, -][dp, -] all_gather");
    register_rule("peak", "a, a -> a; linear: 0, 1 under max");
    EXPECT_EQ(outcome(flat, "peak", {{{4}, "-; max(mp)"}, {{4}, "-"}}), "[-; max(mp)]");
    EXPECT_TRUE(contains(outcome(flat, "peak", {{{4}, "-; sum(mp)"}, {{4}, "-"}}), {"partial"}));
    for (const char* bad : {"a b", "a -> a; b: sum", "a -> ; a: add", "(a -> a",
                            "a -> a; linear: 1", "... ... -> ..."}) {
      EXPECT_TRUE(throws([&] { register_rule("bad", bad); }, ErrorCode::invalid_argument, {"rule"}))
          << bad;
    }
    EXPECT_FALSE(has_rule("bad"));
  });
}

TEST(Inference, TheCacheIsBoundedAndSharedByThreads) {
  const Layout layout = Mesh::parse("x=2").layout("x");
  const auto plan_for = [&](std::int64_t length) {
    return infer("neg", std::vector<TensorSpec>{{{length}, layout}});
  };
  const std::weak_ptr<const OperatorPlan> unused = plan_for(0);
  const auto used = plan_for(1);
  EXPECT_FALSE(unused.expired());
  in_parallel(3, [&](int thread) {
    for (std::int64_t length = 2 + thread; length < 10000; length += 2) {
      ASSERT_EQ(plan_for(length)->outputs[0].shape[0], length);
      ASSERT_EQ(plan_for(1), used);
    }
  });
  EXPECT_TRUE(unused.expired());
}

}  // namespace
}  // namespace shoal::test
