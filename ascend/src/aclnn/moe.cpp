// The aclnn operators of a mixture of experts. Each works out the routing from the expert ids, so
// neither keeps any state, and a program may copy or drop what dispatch returns.
#include <aclnnop/aclnn_moe_distribute_combine_v2.h>
#include <aclnnop/aclnn_moe_distribute_dispatch_v2.h>

#include <cstring>

#include "aclnn/executor.hpp"

namespace shoal::ascend {
namespace {

// The arguments that describe the ranks, as both operators take them.
struct GroupArguments {
  std::int64_t size;
  std::int64_t rank;
  std::int64_t experts;
  std::int64_t tensor_parallel_size;
  std::int64_t shard_type;
  std::int64_t shared_count;
  std::int64_t shared_ranks;
  std::int64_t global_tokens;
};

void check_is_one_of(std::string_view name, std::int64_t value, std::int64_t first,
                     std::int64_t second) {
  if (value == first || value == second) return;
  refuse(codes::invalid, "{} is {}, but must be {}{}.", name, value, first,
         first == second ? "" : fmt::format(" or {}", second));
}

void check_has_type(const OpTensor& tensor, DataType type) {
  if (tensor.is_given && tensor.elements.type != type) {
    refuse(codes::invalid, "{} is {}, but must be {}.", tensor.name,
           to_string(tensor.elements.type), to_string(type));
  }
}

void check_shape(const OpTensor& tensor, DataType type, const Sizes& sizes) {
  check_has_type(tensor, type);
  tensor.check(sizes, tensor);
}

void check_has_room(const OpTensor& tensor, DataType type, std::size_t count) {
  check_shape(tensor, type, tensor.sizes);
  if (tensor.elements.count >= count) return;
  refuse(codes::invalid, "{} has {} elements, but needs {}.", tensor.name, tensor.elements.count,
         count);
}

Experts checked_experts(const Comm& comm, const GroupArguments& group) {
  if (group.size != comm.size || group.rank != comm.rank) {
    refuse(codes::invalid, "epRankId is {} and epWorldSize {}, but this is rank {} of {}.",
           group.rank, group.size, comm.rank, comm.size);
  }
  check_is_one_of("tpWorldSize", group.tensor_parallel_size, 0, 1);
  check_is_one_of("expertShardType", group.shard_type, 0, 0);
  if (group.shared_ranks < 0 || group.shared_ranks >= comm.size) {
    refuse(codes::invalid, "sharedExpertRankNum is {}, but must be 0 to {}.", group.shared_ranks,
           comm.size - 1);
  }
  if (group.shared_ranks != 0 &&
      (group.shared_count < 1 || group.shared_ranks % group.shared_count != 0)) {
    refuse(codes::invalid, "sharedExpertNum is {}, which does not divide sharedExpertRankNum, {}.",
           group.shared_count, group.shared_ranks);
  }
  const std::int64_t holders = comm.size - group.shared_ranks;
  if (group.experts < 1 || group.experts % holders != 0) {
    refuse(codes::invalid, "moeExpertNum is {}, but must be a positive multiple of {} ranks.",
           group.experts, holders);
  }
  return {static_cast<std::size_t>(group.experts), static_cast<int>(group.shared_ranks),
          group.shared_ranks == 0 ? 0 : static_cast<int>(group.shared_count)};
}

// Makes its calls on a communicator's stream.
class CommCalls : public Calls<CommCalls> {
 public:
  CommCalls(const Comm& comm, AddressRange buffers, aclrtStream stream)
      : comm_(comm), buffers_(buffers), stream_(stream) {}

  void run(const Call& call) const {
    const bool sums = std::holds_alternative<CombineArguments>(*call.fusion);
    comm_.submit(call, buffers_, stream_, sums ? call.out : Output());
  }

 private:
  const Comm& comm_;
  AddressRange buffers_;
  aclrtStream stream_;
};

// What both operators need for their `route`. `tokens` is this rank's input or output.
struct RouteOperands {
  RouteOperands(std::string_view function, OpBuilder& builder, const Comm& comm,
                const GroupArguments& group, const OpTensor& tokens, const aclTensor* expert_ids,
                const aclTensor* active_mask)
      : experts(checked_experts(comm, group)) {
    const auto ids = OpTensor::required(expert_ids, "expertIds");
    const auto mask = OpTensor::optional(active_mask, "xActiveMask");
    tokens.check_is_float();
    tokens.check_dimensions(2, 2);
    tokens.check(tokens.sizes, tokens);
    ids.check_dimensions(2, 2);
    const std::int64_t count = tokens.sizes[0];
    check_shape(ids, DataType::int32, {count, ids.sizes[1]});
    check_shape(mask, DataType::boolean, mask.sizes.size() == 1 ? Sizes{count} : ids.sizes);
    if (group.global_tokens != 0 &&
        (group.global_tokens % comm.size != 0 || group.global_tokens / comm.size < count)) {
      refuse(codes::invalid, "globalBs is {}, but must be 0, or {} ranks times at least {} tokens.",
             group.global_tokens, comm.size, count);
    }
    choices = {ids.elements, static_cast<std::size_t>(count),
               static_cast<std::size_t>(ids.sizes[1]), mask.elements};
    hidden = tokens.sizes[1];
    if (comm.chip != nullptr)
      comm.chip->check_moe(function, tokens.elements.type, choices, hidden, experts);
    builder.use({&tokens, &ids, &mask});
  }

  // How many rows it needs is known only once the routing is.
  void check_rows(const OpTensor& rows, DataType type) const {
    rows.check_dimensions(2, 2);
    check_shape(rows, type, {rows.sizes[0], static_cast<std::int64_t>(hidden)});
  }

  Experts experts;
  ExpertChoices choices;
  std::size_t hidden = 0;
};

template <class T>
void store_at(Output buffer, std::size_t index, T value) {
  std::memcpy(static_cast<std::byte*>(buffer.data) + index * sizeof(T), &value, sizeof(T));
}

// The outputs of dispatch that describe its routing.
struct CountOutputs {
  void write(const Routing& routing) const {
    const std::span<const RowOrigin> origins = routing.origins();
    std::size_t row = 0;
    for (std::size_t expert = 0; expert < routing.counts().size(); ++expert) {
      const std::size_t first = row;
      const std::size_t end = first + routing.counts()[expert];
      store_at(by_expert, expert, static_cast<std::int64_t>(is_running_sum ? end : end - first));
      for (int source = 0; source < ranks; ++source) {
        while (row < end && origins[row].rank == source) ++row;
        store_at(by_source, expert * ranks + source, static_cast<std::int32_t>(row));
      }
    }
  }

  Output by_expert;
  Output by_source;
  bool is_running_sum;
  int ranks;
};

}  // namespace
}  // namespace shoal::ascend

using namespace shoal::ascend;
using shoal::DataType;

aclnnStatus aclnnMoeDistributeDispatchV2GetWorkspaceSize(
    const aclTensor* x, const aclTensor* expertIds, const aclTensor* scales,
    const aclTensor* xActiveMask, const aclTensor* /*expertScales*/, const char* groupEp,
    int64_t epWorldSize, int64_t epRankId, int64_t moeExpertNum, const char* /*groupTp*/,
    int64_t tpWorldSize, int64_t /*tpRankId*/, int64_t expertShardType, int64_t sharedExpertNum,
    int64_t sharedExpertRankNum, int64_t quantMode, int64_t globalBs, int64_t expertTokenNumsType,
    const char* /*commAlg*/, const aclTensor* expandX, const aclTensor* dynamicScales,
    const aclTensor* /*assistInfoForCombine*/, const aclTensor* expertTokenNums,
    const aclTensor* epRecvCounts, const aclTensor* /*tpRecvCounts*/,
    const aclTensor* /*expandScales*/, uint64_t* workspaceSize, aclOpExecutor** executor) {
  const char* const function = __func__;
  return aclnn_call(function, [&] {
    OpBuilder builder("aclnnMoeDistributeDispatchV2", workspaceSize, executor);
    check_is_one_of("quantMode", quantMode, 0, 2);
    check_is_one_of("expertTokenNumsType", expertTokenNumsType, 0, 1);
    const bool quantizes = quantMode == 2;
    const auto tokens = OpTensor::required(x, "x");
    const auto smoothing = OpTensor::optional(scales, "scales");
    const auto rows = OpTensor::required(expandX, "expandX");
    const auto row_scales =
        quantizes ? OpTensor::required(dynamicScales, "dynamicScales") : OpTensor{};
    const auto by_expert = OpTensor::required(expertTokenNums, "expertTokenNums");
    const auto by_source = OpTensor::required(epRecvCounts, "epRecvCounts");
    const Comm& comm = builder.find_group(groupEp);
    const RouteOperands route(function, builder, comm,
                              {epWorldSize, epRankId, moeExpertNum, tpWorldSize, expertShardType,
                               sharedExpertNum, sharedExpertRankNum, globalBs},
                              tokens, expertIds, xActiveMask);
    route.check_rows(rows, quantizes ? DataType::int8 : tokens.elements.type);
    if (smoothing.is_given && !quantizes) refuse(codes::invalid, "scales needs quantMode 2.");
    check_shape(smoothing, DataType::float32,
                {moeExpertNum + route.experts.shared_count, tokens.sizes[1]});
    if (quantizes) check_has_room(row_scales, DataType::float32, rows.sizes[0]);
    const std::size_t local =
        epRankId < sharedExpertRankNum ? 1 : moeExpertNum / (epWorldSize - sharedExpertRankNum);
    check_has_room(by_expert, DataType::int64, local);
    check_has_room(by_source, DataType::int32, local * comm.size);
    builder.use({&smoothing, &rows, &row_scales, &by_expert, &by_source});
    const shoal::RowQuantization quantization{
        quantizes ? shoal::Quantization::int8 : shoal::Quantization::none, row_scales.elements,
        smoothing.elements};
    const CountOutputs counts{by_expert.elements, by_source.elements, expertTokenNumsType == 0,
                              comm.size};
    builder.finish([=](const Comm& group, AddressRange buffers, aclrtStream stream) {
      const CommCalls calls(group, buffers, stream);
      shoal::Routing routing;
      calls.route(route.choices, route.experts, routing);
      calls.dispatch(routing, tokens.elements, rows.elements, route.hidden, quantization);
      group.submit_function([=] { counts.write(routing); }, buffers, stream);
    });
  });
}

aclnnStatus aclnnMoeDistributeCombineV2GetWorkspaceSize(
    const aclTensor* expandX, const aclTensor* expertIds, const aclTensor* /*assistInfoForCombine*/,
    const aclTensor* /*epSendCounts*/, const aclTensor* expertScales,
    const aclTensor* /*tpSendCounts*/, const aclTensor* xActiveMask,
    const aclTensor* activationScale, const aclTensor* weightScale, const aclTensor* groupList,
    const aclTensor* /*expandScales*/, const aclTensor* sharedExpertX, const char* groupEp,
    int64_t epWorldSize, int64_t epRankId, int64_t moeExpertNum, const char* /*groupTp*/,
    int64_t tpWorldSize, int64_t /*tpRankId*/, int64_t expertShardType, int64_t sharedExpertNum,
    int64_t sharedExpertRankNum, int64_t globalBs, int64_t outDtype, int64_t commQuantMode,
    int64_t groupListType, const char* /*commAlg*/, const aclTensor* out, uint64_t* workspaceSize,
    aclOpExecutor** executor) {
  const char* const function = __func__;
  return aclnn_call(function, [&] {
    OpBuilder builder("aclnnMoeDistributeCombineV2", workspaceSize, executor);
    check_is_one_of("outDtype", outDtype, 0, 0);
    check_is_one_of("commQuantMode", commQuantMode, 0, 2);
    check_is_one_of("groupListType", groupListType, 0, 0);
    if (activationScale != nullptr || weightScale != nullptr || groupList != nullptr) {
      refuse(codes::invalid, "activationScale, weightScale and groupList must be null.");
    }
    const auto rows = OpTensor::required(expandX, "expandX");
    const auto weights = OpTensor::required(expertScales, "expertScales");
    const auto addend = OpTensor::optional(sharedExpertX, "sharedExpertX");
    const auto sums = OpTensor::required(out, "out");
    const RouteOperands route(function, builder, builder.find_group(groupEp),
                              {epWorldSize, epRankId, moeExpertNum, tpWorldSize, expertShardType,
                               sharedExpertNum, sharedExpertRankNum, globalBs},
                              sums, expertIds, xActiveMask);
    route.check_rows(rows, sums.elements.type);
    check_shape(weights, DataType::float32,
                {sums.sizes[0], static_cast<std::int64_t>(route.choices.top_k)});
    // Its tokens may be a batch of sequences.
    const bool is_batch = addend.sizes.size() == 3 && addend.sizes[2] == sums.sizes[1] &&
                          addend.elements.count == sums.elements.count;
    addend.check(is_batch ? addend.sizes : sums.sizes, sums);
    builder.use({&rows, &weights, &addend});
    builder.finish([=](const Comm& group, AddressRange buffers, aclrtStream stream) {
      const CommCalls calls(group, buffers, stream);
      shoal::Routing routing;
      calls.route(route.choices, route.experts, routing);
      calls.combine(routing, rows.elements, weights.elements, sums.elements, route.hidden,
                    addend.elements);
    });
  });
}

aclnnStatus aclnnMoeDistributeDispatchV2(void* /*workspace*/, uint64_t /*workspaceSize*/,
                                         aclOpExecutor* executor, aclrtStream stream) {
  return execute(__func__, executor, stream);
}

aclnnStatus aclnnMoeDistributeCombineV2(void* /*workspace*/, uint64_t /*workspaceSize*/,
                                        aclOpExecutor* executor, aclrtStream stream) {
  return execute(__func__, executor, stream);
}
