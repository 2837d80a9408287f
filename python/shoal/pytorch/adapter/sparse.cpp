// A sparse all-reduce gathers every rank's entries, and then each rank adds them up alike.
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include <array>

#include "errors.hpp"
#include "request.hpp"

namespace shoal::pytorch {
namespace {

// How many entries each rank has.
std::vector<std::int64_t> exchange_entries(const char* call, const Communicator& communicator,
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

// Notes an all-gather along the first dimension, and returns the tensor that it will fill.
at::Tensor gather_rows(Request& request, const at::Tensor& own,
                       const std::vector<std::int64_t>& rows) {
  std::vector<std::int64_t> shape = own.sizes().vec();
  const std::size_t row =
      c10::multiply_integers(own.sizes().slice(1)) * Encoding(own.scalar_type()).units;
  std::vector<std::size_t> counts(rows.begin(), rows.end());
  for (std::size_t& count : counts) count *= row;
  shape[0] = c10::sum_integers(rows);
  at::Tensor all = at::empty(shape, own.options());
  request.all_gather_v(request.buffers().read(own), request.buffers().write(all),
                       request.keep(std::move(counts)));
  return all;
}

void plan_gathers(Request& request, const Communicator& communicator, const at::Tensor& tensor) {
  const Unobserved unobserved;
  const at::Tensor own = tensor.coalesce();
  const std::vector<std::int64_t> entries = exchange_entries(request.name, communicator, own);
  const at::Tensor indices = gather_rows(request, own._indices().t(), entries);
  const at::Tensor values = gather_rows(request, own._values(), entries);
  // Releasing the entries that this replaces may take the GIL, so it must happen later.
  request.remainder.last_step = [=, replaced = std::pair(tensor._indices(), tensor._values())] {
    const Unobserved unobserved_here;
    tensor.copy_(at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(),
                                               tensor.options(), /*is_coalesced=*/false)
                     .coalesce());
  };
}

}  // namespace

void all_reduce_sparse(Request& request, const at::Tensor& tensor, const Reduction& reduction) {
  if (reduction.op != Reduce::sum || reduction.factor) {
    refuse(request.name, "a sparse tensor can only be summed");
  }
  request.overwrites(tensor);
  request.first_step = [tensor](Request& planned, const Communicator& communicator) {
    plan_gathers(planned, communicator, tensor);
  };
}

}  // namespace shoal::pytorch
