// Sparse all-reduce: every rank gathers all ranks' entries, and adds them up in the same order.
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include <array>

#include "errors.hpp"
#include "request.hpp"

namespace shoal::pytorch {
namespace {

// Returns every rank's number of entries, and checks that the shapes agree.
std::vector<std::int64_t> gather_entry_counts(const char* call, const Communicator& communicator,
                                              const at::Tensor& own) {
  std::uint64_t shape = own.sparse_dim();
  for (const std::int64_t size : own.sizes()) shape = c10::hash_combine(shape, size);
  const std::array mine{own._nnz(), static_cast<std::int64_t>(shape)};
  std::vector<std::int64_t> all(mine.size() * communicator.size());
  communicator.all_gather(mine, all);
  std::vector<std::int64_t> entries;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    if (all[2 * rank + 1] != mine[1]) {
      fail(ErrorCode::mismatch, call, ": the sparse tensors of ranks ", rank, " and ",
           communicator.rank(), " differ in shape. This rank's is ", own.sizes(), ", with ",
           own.sparse_dim(), " sparse dimensions.");
    }
    entries.push_back(all[2 * rank]);
  }
  return entries;
}

// Adds an all-gather along the first dimension, and returns the tensor that it will fill.
at::Tensor gather_rows(OpRequest& request, const at::Tensor& own,
                       const std::vector<std::int64_t>& rows) {
  std::vector<std::int64_t> shape = own.sizes().vec();
  const Counts counts = counts_of_rows(own, rows);
  shape[0] = c10::sum_integers(rows);
  at::Tensor all = at::empty(shape, own.options());
  request.all_gather_v(request.buffers().read(own), request.buffers().write(all), Parts(counts));
  return all;
}

void lower_gathers(OpRequest& request, const Communicator& communicator, const at::Tensor& tensor) {
  const NoAutogradGuard no_autograd;
  const at::Tensor own = tensor.coalesce();
  const std::vector<std::int64_t> entries = gather_entry_counts(request.name, communicator, own);
  const at::Tensor indices = gather_rows(request, own._indices().t(), entries);
  const at::Tensor values = gather_rows(request, own._values(), entries);
  // The calls read `own`. Releasing the old entries may take the GIL, which `last_step` may not.
  const std::array kept{own._indices(), own._values(), tensor._indices(), tensor._values()};
  request.finalizer.last_step = [tensor, indices, values, kept] {
    const NoAutogradGuard no_autograd_here;
    tensor.copy_(at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(),
                                               tensor.options(), /*is_coalesced=*/false)
                     .coalesce());
  };
}

}  // namespace

void all_reduce_sparse(OpRequest& request, const at::Tensor& tensor, const ReduceSpec& reduction) {
  if (reduction.op != Reduce::sum || reduction.factor) {
    refuse(request.name, "a sparse tensor can only be summed");
  }
  request.bumps_versions = true;
  request.first_step = [tensor](OpRequest& started, const Communicator& communicator) {
    lower_gathers(started, communicator, tensor);
  };
}

}  // namespace shoal::pytorch
