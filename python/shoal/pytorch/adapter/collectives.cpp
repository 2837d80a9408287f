// Lowers each of PyTorch's collectives to Shoal's calls.
#include <algorithm>

#include "arguments.hpp"
#include "backend.hpp"

namespace shoal::pytorch {
namespace {

using c10d::OpType;

// Coalesced tensors smaller than this on average are copied into one call, which saves latency.
constexpr std::size_t max_packed_bytes = std::size_t{16} << 10;

Counts counts_of(at::TensorList tensors) {
  Counts counts;
  for (const at::Tensor& tensor : tensors) {
    counts.push_back(tensor.numel() * DtypeInfo(tensor.scalar_type()).units);
  }
  return counts;
}

bool is_worth_packing(at::TensorList tensors) {
  if (tensors.size() < 2) return false;
  const at::ScalarType scalar = type_of(tensors);
  const auto is_alike = [&](const at::Tensor& each) {
    return each.layout() == at::kStrided && (each.scalar_type() == scalar || each.numel() == 0);
  };
  return std::ranges::all_of(tensors, is_alike) &&
         elements_in(tensors) * c10::elementSize(scalar) < max_packed_bytes * tensors.size();
}

at::TensorList one_for_each_rank(const char* call, at::TensorList tensors, std::size_t ranks) {
  if (tensors.size() != ranks) {
    refuse(call, "a list has ", tensors.size(), " tensors, but there are ", ranks, " ranks");
  }
  return tensors;
}

void check_even_parts(const char* call, at::TensorList whole, at::TensorList part, int ranks) {
  check_same_type(call, whole, part);
  if (elements_in(whole) == elements_in(part) * ranks) return;
  refuse(call, "a part has ", elements_in(part), " elements and there are ", ranks,
         " ranks, but the whole has ", elements_in(whole));
}

void check_pairs(const char* call, const Tensors& outputs, const Tensors& inputs) {
  if (outputs.size() == inputs.size()) return;
  refuse(call, "there are ", inputs.size(), " inputs, but ", outputs.size(), " outputs");
}

void check_same_size(const char* call, at::TensorList tensors) {
  if (!is_even(tensors)) refuse(call, "the tensors of the list differ in size");
}

// A root beyond the range of int must not wrap into a valid one.
int root_of(const char* call, std::int64_t root, int ranks) {
  if (root < 0 || root >= ranks) {
    refuse(call, "the root is rank ", root, ", but the ranks are 0 to ", ranks - 1);
  }
  return static_cast<int>(root);
}

}  // namespace

ReduceSpec Backend::reduction_for(Collective collective, const char* call, const c10d::ReduceOp& op,
                                  at::ScalarType scalar) const {
  return {call, op, scalar, chip_ != nullptr && !is_widened(collective, scalar) ? chip_ : nullptr};
}

void Backend::lower_all_reduce(OpRequest& request, at::TensorList tensors,
                               const c10d::ReduceOp& op) const {
  const at::ScalarType scalar = type_of(tensors);
  const ReduceSpec reduction = reduction_for(Collective::all_reduce, request.name, op, scalar);
  const Output data = request.buffers().update(tensors);
  if (reduction.op == Reduce::avg || reduction.factor) request.bumps_versions = true;
  request.all_reduce(request.buffers().scaled(data, scalar, reduction.factor), data, reduction.op);
}

WorkPointer Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return run(OpType::ALLREDUCE, "shoal:all_reduce", tensors, tensors, options,
             [&](OpRequest& request) {
               if (tensors.size() > 1) {
                 const ReduceSpec reduction = reduction_for(Collective::all_reduce, request.name,
                                                            options.reduceOp, type_of(tensors));
                 const Output data =
                     request.buffers().merged(tensors, tensors, reduction.local_form(request.name));
                 return request.all_reduce(data, data, reduction.op);
               }
               const at::Tensor& tensor = single_tensor(request.name, tensors);
               if (!tensor.is_sparse()) return lower_all_reduce(request, tensor, options.reduceOp);
               all_reduce_sparse(request, tensor,
                                 reduction_for(Collective::all_reduce, request.name,
                                               options.reduceOp, tensor.scalar_type()));
             });
}

WorkPointer Backend::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  const auto lower = [&](OpRequest& request) {
    request.bumps_versions = true;
    if (is_worth_packing(tensors)) return lower_all_reduce(request, tensors, options.reduceOp);
    for (const at::Tensor& tensor : tensors) lower_all_reduce(request, tensor, options.reduceOp);
  };
  return run(OpType::ALLREDUCE_COALESCED, "shoal:all_reduce", tensors, tensors, options, lower);
}

WorkPointer Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return run(OpType::REDUCE, "shoal:reduce", tensors, tensors, options, [&](OpRequest& request) {
    const at::Tensor& tensor = single_tensor(request.name, tensors);
    const int root = root_of(request.name, options.rootRank, size_);
    const ReduceSpec reduction =
        reduction_for(Collective::reduce, request.name, options.reduceOp, tensor.scalar_type());
    TensorBuffers& buffers = request.buffers();
    const Output out = rank_ == root ? buffers.update(tensor) : Output();
    if (reduction.op == Reduce::avg || reduction.factor) request.bumps_versions = true;
    const Input in = rank_ == root ? Input(out) : buffers.read(tensor);
    request.reduce(buffers.scaled(in, tensor.scalar_type(), reduction.factor), out, root,
                   reduction.op);
  });
}

void Backend::lower_reduce_scatter(OpRequest& request, const at::Tensor& part, at::TensorList whole,
                                   const c10d::ReduceOp& op) const {
  check_same_type(request.name, whole, part);
  const ReduceSpec reduction =
      reduction_for(Collective::reduce_scatter, request.name, op, type_of(whole));
  request.bumps_versions = true;
  TensorBuffers& buffers = request.buffers();
  const Input in = buffers.scaled(buffers.read(whole), type_of(whole), reduction.factor);
  const Output out = buffers.write(part);
  if (is_even(whole)) {
    check_even_parts(request.name, whole, part, size_);
    const auto own = static_cast<std::ptrdiff_t>(out.count) * rank_;
    return request.reduce_scatter(buffers.without_overlap(in, out, -own), out, reduction.op);
  }
  const Counts counts = counts_of(whole);
  request.reduce_scatter_v(buffers.without_overlap(in, out, -offset_of(counts, rank_)),
                           Parts(counts), out, reduction.op);
}

WorkPointer Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  const auto lower = [&](OpRequest& request) {
    lower_reduce_scatter(request, single_tensor(request.name, outputs),
                         one_for_each_rank(request.name, list_in(inputs), size_), options.reduceOp);
  };
  return run(OpType::REDUCE_SCATTER, "shoal:reduce_scatter", list_in(inputs), outputs, options,
             lower);
}

WorkPointer Backend::reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                           const c10d::ReduceScatterOptions& options) {
  return run(
      OpType::_REDUCE_SCATTER_BASE, "shoal:reduce_scatter", input, output, options,
      [&](OpRequest& request) { lower_reduce_scatter(request, output, input, options.reduceOp); });
}

WorkPointer Backend::reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  const auto lower = [&](OpRequest& request) {
    check_pairs(request.name, outputs, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      lower_reduce_scatter(request, outputs[i], inputs[i], options.reduceOp);
    }
  };
  return run(OpType::COALESCED, "shoal:reduce_scatter", inputs, outputs, options, lower);
}

WorkPointer Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const auto lower = [&](OpRequest& request) {
    const int root = root_of(request.name, options.rootRank, size_);
    TensorBuffers& buffers = request.buffers();
    if (tensors.size() > 1) {
      const std::int64_t index = options.rootTensor;
      if (rank_ == root && (index < 0 || index >= std::ssize(tensors))) {
        refuse(request.name, "the root tensor is ", index, ", but there are ", tensors.size());
      }
      const auto source = rank_ == root ? at::TensorList(tensors[index]) : at::TensorList();
      return request.broadcast(buffers.merged(source, tensors, nullptr), root);
    }
    const at::Tensor& tensor = single_tensor(request.name, tensors);
    if (rank_ != root) return request.broadcast(buffers.write(tensor), root);
    // An in-place broadcast never writes to the root's buffer.
    const Input data = buffers.read(tensor);
    request.broadcast(Output(const_cast<void*>(data.data), data.count, data.type), root);
  };
  return run(OpType::BROADCAST, "shoal:broadcast", tensors, tensors, options, lower);
}

void Backend::lower_all_gather(OpRequest& request, at::TensorList whole,
                               at::TensorList part) const {
  check_even_parts(request.name, whole, part, size_);
  TensorBuffers& buffers = request.buffers();
  const Input in = buffers.read(part);
  const Output out = buffers.write(whole);
  request.bumps_versions = true;
  request.all_gather(buffers.without_overlap(in, out, in.count * rank_), out);
}

WorkPointer Backend::allgather(TensorLists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  const auto lower = [&](OpRequest& request) {
    const at::Tensor& part = single_tensor(request.name, inputs);
    const at::TensorList whole = one_for_each_rank(request.name, list_in(outputs), size_);
    if (is_even(whole)) return lower_all_gather(request, whole, part);
    check_same_type(request.name, whole, part);
    request.bumps_versions = true;
    TensorBuffers& buffers = request.buffers();
    const Counts counts = counts_of(whole);
    const Output out = buffers.write(whole);
    request.all_gather_v(buffers.without_overlap(buffers.read(part), out, offset_of(counts, rank_)),
                         out, Parts(counts));
  };
  return run(OpType::ALLGATHER, "shoal:all_gather", inputs, list_in(outputs), options, lower);
}

WorkPointer Backend::all_gather_single(at::Tensor& output, at::Tensor& input,
                                       const c10d::AllgatherOptions& options) {
  return run(OpType::_ALLGATHER_BASE, "shoal:all_gather", input, output, options,
             [&](OpRequest& request) { lower_all_gather(request, output, input); });
}

WorkPointer Backend::all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  return run(OpType::COALESCED, "shoal:all_gather", inputs, outputs, options,
             [&](OpRequest& request) {
               check_pairs(request.name, outputs, inputs);
               for (std::size_t i = 0; i < inputs.size(); ++i)
                 lower_all_gather(request, outputs[i], inputs[i]);
             });
}

// `outputs` has a list for each rank, like that rank's `inputs`.
WorkPointer Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) {
  Tensors whole;
  for (const Tensors& list : outputs) whole.insert(whole.end(), list.begin(), list.end());
  const auto lower = [&](OpRequest& request) {
    const auto is_like_inputs = [&](const Tensors& list) {
      return counts_of(list) == counts_of(inputs);
    };
    if (std::ssize(outputs) != size_ || !std::ranges::all_of(outputs, is_like_inputs)) {
      refuse(request.name, "the outputs must be ", size_, " lists, each like the list of inputs");
    }
    if (!inputs.empty()) lower_all_gather(request, whole, inputs);
  };
  return run(OpType::ALLGATHER_COALESCED, "shoal:all_gather", inputs, whole, options, lower);
}

void Backend::lower_gather(OpRequest& request, at::TensorList whole, const at::Tensor& part,
                           int root) const {
  TensorBuffers& buffers = request.buffers();
  const Input in = buffers.read(part);
  if (rank_ != root) return request.gather(in, Output(), root);
  check_same_size(request.name, whole);
  check_even_parts(request.name, whole, part, size_);
  const Output out = buffers.write(whole);
  request.bumps_versions = true;
  request.gather(buffers.without_overlap(in, out, in.count * rank_), out, root);
}

WorkPointer Backend::gather(TensorLists& outputs, Tensors& inputs,
                            const c10d::GatherOptions& options) {
  const at::TensorList whole = list_in(outputs);
  return run(OpType::GATHER, "shoal:gather", inputs, whole, options, [&](OpRequest& request) {
    const int root = root_of(request.name, options.rootRank, size_);
    if (rank_ == root) one_for_each_rank(request.name, whole, size_);
    lower_gather(request, whole, single_tensor(request.name, inputs), root);
  });
}

WorkPointer Backend::gather_single(at::Tensor& output, at::Tensor& input,
                                   const c10d::GatherOptions& options) {
  return run(OpType::GATHER, "shoal:gather", input, output, options, [&](OpRequest& request) {
    lower_gather(request, output, input, root_of(request.name, options.rootRank, size_));
  });
}

WorkPointer Backend::scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ScatterOptions& options) {
  const at::TensorList whole = list_in(inputs);
  return run(OpType::SCATTER, "shoal:scatter", whole, outputs, options, [&](OpRequest& request) {
    const at::Tensor& part = single_tensor(request.name, outputs);
    const int root = root_of(request.name, options.rootRank, size_);
    TensorBuffers& buffers = request.buffers();
    const Output out = buffers.write(part);
    if (rank_ != root) return request.scatter(Input(), out, root);
    check_same_size(request.name, one_for_each_rank(request.name, whole, size_));
    check_even_parts(request.name, whole, part, size_);
    const auto own = static_cast<std::ptrdiff_t>(out.count) * rank_;
    request.scatter(buffers.without_overlap(buffers.read(whole), out, -own), out, root);
  });
}

// Both forms always make the uneven call, since a rank whose own parts are even cannot know that
// its peers' are. Their counts outlive `run`, so that no call allocates a copy of them.
WorkPointer Backend::all_to_all_single(at::Tensor& output, at::Tensor& input, Sizes& output_rows,
                                       Sizes& input_rows, const c10d::AllToAllOptions& options) {
  Counts sent, received;
  const auto lower = [&](OpRequest& request) {
    check_same_type(request.name, input, output);
    TensorBuffers& buffers = request.buffers();
    const Input in = buffers.read(input);
    const Output out = buffers.write(output);
    request.borrow_parts();
    if (input_rows.empty() && output_rows.empty() && input.dim() > 0 &&
        input.size(0) % size_ == 0) {
      if (in.count != out.count) {
        refuse(request.name, "the input has ", input.numel(), " elements, but the output has ",
               output.numel());
      }
      sent.assign(size_, in.count / size_);
      return request.all_to_all_v(buffers.without_overlap(in, out, 0), Parts(sent), out,
                                  Parts(sent));
    }
    sent = counts_of_splits(request.name, input, input_rows, size_);
    received = counts_of_splits(request.name, output, output_rows, size_);
    request.all_to_all_v(buffers.without_overlap(in, out, std::nullopt), Parts(sent), out,
                         Parts(received));
  };
  return run(OpType::ALLTOALL_BASE, "shoal:all_to_all", input, output, options, lower);
}

WorkPointer Backend::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  const Counts sent = counts_of(inputs), received = counts_of(outputs);
  return run(OpType::ALLTOALL, "shoal:all_to_all", inputs, outputs, options,
             [&](OpRequest& request) {
               TensorBuffers& buffers = request.buffers();
               const Input in = buffers.read(one_for_each_rank(request.name, inputs, size_));
               const Output out = buffers.write(one_for_each_rank(request.name, outputs, size_));
               check_same_type(request.name, inputs, outputs);
               request.bumps_versions = true;
               request.borrow_parts();
               request.all_to_all_v(buffers.without_overlap(in, out, std::nullopt), Parts(sent),
                                    out, Parts(received));
             });
}

// As with Gloo, the results of all earlier collectives are ready afterwards.
WorkPointer Backend::barrier(const c10d::BarrierOptions& options) {
  return run(OpType::BARRIER, "shoal:barrier", {}, {}, options, [&](OpRequest& request) {
    request.follows_earlier = true;
    request.barrier();
    const auto gpu = accelerator_.gpu();
    const auto streams = accelerator_.streams_in_use();
    if (!gpu || !streams) return;
    request.finalizer.last_step = [=] {
      for (const c10::Stream each : {streams->side, streams->caller})
        gpu->synchronize(native(each));
    };
  });
}

}  // namespace shoal::pytorch
