// `MeshCommunicator`: runs redistributions and operators' plans on host buffers.
#include <cstring>

#include "layout/text.hpp"
#include "sharded/buffers.hpp"
#include "sharded/steps.hpp"
#include "shoal/sharded.hpp"
#include "shoal/summaries.hpp"

namespace shoal {

using namespace layouts;

namespace {

Layout replicated(const Mesh& mesh, const Extents& shape) {
  return {mesh, std::vector<Sharding>(shape.size())};
}

}  // namespace

void DistTensor::expect_type(DataType type) const {
  if (type != spec_.type) {
    refuse("the tensor holds {}, not {}.", to_string(spec_.type), to_string(type));
  }
}

MeshCommunicator::MeshCommunicator(Communicator communicator, Mesh mesh, Policy policy)
    : communicator_(std::move(communicator)), mesh_(std::move(mesh)), policy_(policy) {
  const int last = std::ranges::max(mesh_.ranks());
  if (last >= communicator_.size()) {
    refuse("the mesh {} has rank {}, but the communicator has only {} ranks.", to_string(mesh_),
           last, communicator_.size());
  }
  if (!mesh_.contains(rank())) refuse("rank {} is not in the mesh {}.", rank(), to_string(mesh_));
}

void MeshCommunicator::expect_own(const Layout& layout) const {
  if (layout.mesh() != mesh_) {
    refuse("the layout is on the mesh {}, but this communicator is on {}.",
           to_string(layout.mesh()), to_string(mesh_));
  }
}

const Communicator& MeshCommunicator::group(const std::vector<int>& axes) {
  for (const auto& [known, communicator] : groups_) {
    if (known == axes) return communicator;
  }
  const std::vector<int> members = mesh_.group(rank(), axes);
  const bool everyone =
      count_of(members) == communicator_.size() && std::ranges::is_sorted(members);
  if (everyone || axes.empty()) return groups_.emplace_back(axes, communicator_).second;
  const Options options{.name = communicator_.name() + "/" + axes_text(mesh_, axes),
                        .id = mesh_.hash()};
  return groups_.emplace_back(axes, communicator_.subgroup(members, options)).second;
}

DistTensor MeshCommunicator::allocate(TensorSpec spec, Output& memory) const {
  const std::size_t count = spec.local_count(rank());
  std::shared_ptr<std::byte[]> bytes(new std::byte[count * size_of(spec.type)]);
  memory = {bytes.get(), count, spec.type};
  return {std::move(spec), std::move(bytes), count};
}

DistTensor MeshCommunicator::run(const Redistribution& plan, DistTensor x) {
  for (const Redistribution::Step& step : plan.steps) {
    Output memory;
    DistTensor next = allocate(step.to, memory);
    bytes_received_ += run_step(step, rank(), group(step.axes), x.local(), memory);
    x = std::move(next);
  }
  x.spec_.layout = plan.to.layout;
  return x;
}

std::vector<std::byte> MeshCommunicator::gather(const OperatorPlan::Merge& merge,
                                                std::vector<std::byte> summary) {
  if (merge.axes.empty()) return summary;
  const Communicator& members = group(merge.axes);
  std::vector<std::byte> all(summary.size() * members.size());
  members.all_gather(summary, all);
  bytes_received_ += static_cast<std::int64_t>(all.size() - summary.size());
  return all;
}

DistTensor MeshCommunicator::borrow(Input local, Extents shape, const Layout& layout) const {
  expect_own(layout);
  TensorSpec spec{std::move(shape), layout, local.type};
  expect_buffer("the buffer", local, spec.local_count(rank()), local.type);
  return {std::move(spec), {std::shared_ptr<void>(), local.data}, local.count};
}

DistTensor MeshCommunicator::distribute(Input whole, Extents shape, const Layout& layout) {
  const Layout everywhere = replicated(mesh_, shape);
  DistTensor part = redistribute(borrow(whole, std::move(shape), everywhere), layout);
  if (part.local().data != whole.data) return part;
  Output memory;
  DistTensor copy = allocate(part.spec(), memory);
  if (memory.count > 0) std::memcpy(memory.data, whole.data, memory.count * size_of(memory.type));
  return copy;
}

DistTensor MeshCommunicator::redistribute(const DistTensor& x, const Layout& to) {
  expect_own(x.layout());
  return run(plan_redistribution(x.spec(), to), x);
}

DistTensor MeshCommunicator::full(const DistTensor& x) {
  return redistribute(x, replicated(mesh_, x.spec().shape));
}

TopkResult MeshCommunicator::topk(const DistTensor& x, std::int64_t k, const TopkOptions& options) {
  expect_own(x.layout());
  expect_float("topk", x.spec().type);
  const auto plan = infer("topk", {&x.spec(), 1}, {{"k", k}, {"dim", options.dim}}, policy_);
  const DistTensor in = run(plan->inputs[0], x);
  std::vector<std::byte> summary(plan->summary_bytes(0, rank()));
  summarise_topk(*plan, rank(), in.local(), options.largest, summary);
  Output values;
  Output indices;
  TopkResult result{allocate(plan->outputs[0], values), allocate(plan->outputs[1], indices)};
  finish_topk(*plan, rank(), gather(plan->merges[0], std::move(summary)), options.largest, values,
              indices);
  return result;
}

DistTensor MeshCommunicator::layer_norm(const DistTensor& x, const Extents& normalized_shape,
                                        const LayerNormOptions& options) {
  expect_own(x.layout());
  std::vector<DistTensor> inputs = {x};
  if (options.weight) inputs.push_back(*options.weight);
  if (options.bias) inputs.push_back(*options.bias);
  std::vector<TensorSpec> specs;
  for (const DistTensor& input : inputs) {
    expect_float("layer_norm", input.spec().type);
    specs.push_back(input.spec());
  }
  const auto plan = infer("layer_norm", specs, {{"normalized_shape", normalized_shape}}, policy_);
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = run(plan->inputs[i], inputs[i]);
  std::vector<std::byte> summary(plan->summary_bytes(0, rank()));
  summarise_layer_norm(*plan, rank(), inputs[0].local(), summary);
  Output out;
  DistTensor result = allocate({x.spec().shape, plan->outputs[0].layout, x.spec().type}, out);
  finish_layer_norm(*plan, rank(), gather(plan->merges[0], std::move(summary)), inputs[0].local(),
                    options.weight ? inputs[1].local() : Input(),
                    options.bias ? inputs.back().local() : Input(), options.eps, out);
  return result;
}

std::vector<DistTensor> MeshCommunicator::split(const DistTensor& x,
                                                const OperatorArgument& size_or_sections, int dim) {
  expect_own(x.layout());
  const auto plan = infer("split", {&x.spec(), 1},
                          {{"split_size_or_sections", size_or_sections}, {"dim", dim}}, policy_);
  const DistTensor in = run(plan->inputs[0], x);
  const Extents shape = in.spec().local_shape(rank());
  Box box;
  for (const std::int64_t length : shape) box.push_back({0, length});
  std::vector<DistTensor> parts;
  for (const TensorSpec& spec : plan->outputs) {
    const OperatorPlan::Range range = plan->local_range(parts.size(), rank());
    box[range.dimension] = {range.start, range.stop};
    if (const std::optional<std::size_t> offset = dense_offset(shape, box)) {
      const auto* start =
          static_cast<const std::byte*>(in.local().data) + *offset * size_of(spec.type);
      parts.push_back({spec, {in.data_, start}, volume(box)});
    } else {
      Output memory;
      parts.push_back(allocate(spec, memory));
      pack(in.local(), shape, box, static_cast<std::byte*>(memory.data));
    }
  }
  return parts;
}

}  // namespace shoal
