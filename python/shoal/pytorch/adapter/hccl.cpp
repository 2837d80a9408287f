#include "hccl.hpp"

#include <ATen/ops/zeros.h>

#include <cstdio>
#include <cstdlib>

#include "arguments.hpp"

namespace shoal::pytorch {
namespace {

// Programs match on the first sentence.
void check_all_to_all_splits(const char* role, const at::Tensor& tensor, const Sizes& rows,
                             int ranks) {
  if (tensor.dim() == 0 || splits_fit(tensor, rows, ranks)) return;
  TORCH_CHECK(false, "Split sizes doesn't match total dim 0 size. The ", role, " has ",
              tensor.size(0), " rows for ", ranks, " ranks, and its split sizes are ",
              at::IntArrayRef(rows), ".");
}

void check_own_part(const char* call, const at::Tensor& part, std::size_t count) {
  const std::size_t elements = count / DtypeInfo(part.scalar_type()).units;
  if (static_cast<std::size_t>(part.numel()) == elements) return;
  refuse(call, "the split sizes give this rank ", elements, " elements, but its tensor has ",
         part.numel());
}

}  // namespace

c10::intrusive_ptr<Backend> HcclBackend::make(int rank, int size, std::string name,
                                              StorePointer store, Milliseconds timeout) {
  return c10::make_intrusive<HcclBackend>(rank, size, std::move(name), std::move(store),
                                          c10::make_intrusive<HcclOptions>(timeout));
}

void HcclBackend::configure(const HcclOptions& given) {
  const auto name = given.hccl_config.find("group_name");
  TORCH_CHECK_TYPE(
      name == given.hccl_config.end() || std::holds_alternative<std::string>(name->second),
      "hccl_config's group_name must be a string.");
  own_options().hccl_config = given.hccl_config;
}

std::string HcclBackend::comm_name() const {
  const HcclOptions& own = own_options();
  const auto given = own.hccl_config.find("group_name");
  const auto* name =
      given != own.hccl_config.end() ? std::get_if<std::string>(&given->second) : nullptr;
  return name != nullptr && !name->empty() ? *name : "group_name_" + getGroupUid();
}

void HcclBackend::mark_used() {
  if (is_used_ || is_used_.exchange(true)) return;
  const char* const asked = std::getenv("ROOTINFO_SUBCOMM_ENABLE");
  if (!is_derived() || !logs || asked == nullptr || std::string_view(asked) != "1") return;
  const std::string line = c10::str(
      "shoal info: Create sub hccl comm by hcclCreateSubCommConfig success, group name is ",
      comm_name(), ", rank ", rank_, " of ", size_, ".\n");
  std::fputs(line.c_str(), stderr);
}

// Calls from C get a communicator of their own. On the group's, one could overtake a call that is
// queued behind a future's callback, on some ranks and not on others.
void HcclBackend::share_with_c(const std::string& library, int device) {
  with_torch_errors([&] {
    const std::lock_guard lock(names_mutex_);
    const Communicator group = communicator();
    if (!for_c_) {
      std::vector<int> all(size_);
      std::iota(all.begin(), all.end(), 0);
      for_c_ = group.subgroup(all, {.name = group.name() + ", in C"});
    }
    names_.try_emplace(device, library, *for_c_, comm_name(), device);
  });
}

void HcclBackend::on_close() {
  const std::lock_guard lock(names_mutex_);
  names_.clear();
  for_c_.reset();
}

void HcclBackend::abort() {
  Backend::abort();
  const std::lock_guard lock(names_mutex_);
  if (for_c_) with_torch_errors([&] { for_c_->abort(); });
  // Later, these might be the names of the group that replaces this one.
  names_.clear();
}

Backend::Pointer HcclBackend::split(const StorePointer& store, const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) {
  Pointer child = Backend::split(store, ranks, options);
  const auto* const given = dynamic_cast<const HcclOptions*>(options.get());
  if (child && given != nullptr) static_cast<HcclBackend&>(*child).configure(*given);
  return child;
}

void HcclBackend::admit(const char* call, at::TensorList inputs, at::TensorList results) {
  for (const at::TensorList tensors : {inputs, results}) {
    for (const at::Tensor& tensor : tensors) {
      if (!npu::is_npu(tensor.device())) {
        refuse(call, "a tensor is on ", tensor.device(), ", but \"hccl\" takes only npu tensors");
      }
      if (tensor.layout() != at::kStrided) refuse(call, "\"hccl\" takes only dense tensors");
      TORCH_CHECK(tensor.storage_offset() == 0 || !npu::has_internal_format(tensor),
                  "For a tensor of internal format, it's storage_offset must be 0");
    }
  }
  mark_used();
}

ReduceSpec HcclBackend::reduction_for(Collective collective, const char* call,
                                      const c10d::ReduceOp& op, at::ScalarType scalar) const {
  using Op = c10d::ReduceOp;
  if (op.op_ == Op::BAND || op.op_ == Op::BOR || op.op_ == Op::BXOR) {
    const char* const name = op.op_ == Op::BAND ? "BAND" : op.op_ == Op::BOR ? "BOR" : "BXOR";
    refuse(call, "Cannot use ReduceOp.", name, " with HCCL");
  }
  // The average of widened zeros and ones is rounded down, and so is 1 only if all are.
  if (op.op_ == Op::AVG && scalar == at::kBool && is_widened(collective, scalar)) {
    return Backend::reduction_for(collective, call, Op::MIN, scalar);
  }
  return Backend::reduction_for(collective, call, op, scalar);
}

// A list of equal tensors is one buffer, which is cut or padded with zeros to fit the outputs.
WorkPointer HcclBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                        const c10d::ReduceScatterOptions& options) {
  const at::TensorList list = list_in(inputs);
  if (outputs.size() != 1 || list.empty() || !is_even(list)) {
    return Backend::reduce_scatter(outputs, inputs, options);
  }
  const at::Tensor& part = outputs.front();
  Tensors whole = list.vec();  // It owns the zeros during a blocking call.
  const auto lower = [&](OpRequest& request) {
    check_same_type(request.name, list, part);
    const ReduceSpec reduction = reduction_for(Collective::reduce_scatter, request.name,
                                               options.reduceOp, part.scalar_type());
    request.bumps_versions = true;
    TensorBuffers& buffers = request.buffers();
    if (const std::int64_t missing = part.numel() * size_ - elements_in(list); missing > 0) {
      const NoAutogradGuard no_autograd;
      whole.push_back(at::zeros({missing}, part.options()));
    }
    const Output out = buffers.write(part);
    const Input all = buffers.read(whole);
    const Input in = buffers.scaled({all.data, out.count * size_, out.type}, part.scalar_type(),
                                    reduction.factor);
    const auto own = static_cast<std::ptrdiff_t>(out.count) * rank_;
    request.reduce_scatter(buffers.without_overlap(in, out, -own), out, reduction.op);
  };
  return run(c10d::OpType::REDUCE_SCATTER, "shoal:reduce_scatter", list, outputs, options, lower);
}

WorkPointer HcclBackend::all_to_all_single(at::Tensor& output, at::Tensor& input,
                                           Sizes& output_rows, Sizes& input_rows,
                                           const c10d::AllToAllOptions& options) {
  check_all_to_all_splits("input", input, input_rows, size_);
  if (!input_rows.empty() || !output_rows.empty()) {
    check_all_to_all_splits("output", output, output_rows, size_);
  }
  return Backend::all_to_all_single(output, input, output_rows, input_rows, options);
}

WorkPointer HcclBackend::recvAnysource(Tensors& /*tensors*/, int /*tag*/) {
  return with_torch_errors([]() -> WorkPointer {
    refuse("recv", "ProcessGroupHCCL does not support receiving from any source. Pass src");
  });
}

WorkPointer HcclBackend::reduce_scatter_uneven(const at::Tensor& part, const at::Tensor& whole,
                                               const Sizes& rows,
                                               const c10d::ReduceScatterOptions& options) {
  const auto lower = [&](OpRequest& request) {
    check_same_type(request.name, whole, part);
    const ReduceSpec reduction = reduction_for(Collective::reduce_scatter, request.name,
                                               options.reduceOp, whole.scalar_type());
    const Counts counts = counts_of_splits(request.name, whole, rows, size_);
    check_own_part(request.name, part, counts[rank_]);
    request.bumps_versions = true;
    TensorBuffers& buffers = request.buffers();
    const Input in = buffers.scaled(buffers.read(whole), whole.scalar_type(), reduction.factor);
    const Output out = buffers.write(part);
    request.reduce_scatter_v(buffers.without_overlap(in, out, -offset_of(counts, rank_)),
                             Parts(counts), out, reduction.op);
  };
  return run(c10d::OpType::_REDUCE_SCATTER_BASE, "shoal:reduce_scatter", whole, part, options,
             lower);
}

WorkPointer HcclBackend::all_gather_uneven(const at::Tensor& whole, const at::Tensor& part,
                                           const Sizes& rows,
                                           const c10d::AllgatherOptions& options) {
  const auto lower = [&](OpRequest& request) {
    check_same_type(request.name, whole, part);
    const Counts counts = counts_of_splits(request.name, whole, rows, size_);
    check_own_part(request.name, part, counts[rank_]);
    request.bumps_versions = true;
    TensorBuffers& buffers = request.buffers();
    const Output out = buffers.write(whole);
    request.all_gather_v(buffers.without_overlap(buffers.read(part), out, offset_of(counts, rank_)),
                         out, Parts(counts));
  };
  return run(c10d::OpType::_ALLGATHER_BASE, "shoal:all_gather", part, whole, options, lower);
}

}  // namespace shoal::pytorch
