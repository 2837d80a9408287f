#pragma once

#include <list>
#include <vector>

#include "elements.hpp"
#include "job.hpp"
#include "shoal/call.hpp"

namespace shoal::pytorch {

// One call of PyTorch's as Shoal's calls. They are only noted here, so that a bad argument in the
// last one is refused before the first has sent anything.
class Request : public Calls<Request> {
 public:
  explicit Request(const char* name) : name(name), remainder(name) {}

  void run(const Call& call) const {
    calls.push_back(call);
    if (call.in.count == 0 || call.out.count == 0) ignore_empty_types(calls.back());
    if (call.fusion != nullptr) calls.back().fusion = &fusions_.emplace_back(*call.fusion);
  }
  Buffers& buffers() { return remainder.buffers; }
  // Raises their version counters at the end, so that autograd refuses to use a copy that it saved.
  // Programs count on that not happening where Gloo does not do it, as DDP does for its buffers.
  void overwrites(at::TensorList tensors) {
    remainder.overwritten.append(tensors.begin(), tensors.end());
  }
  // Keeps the counts of an uneven call until it has started.
  Parts keep(std::vector<std::size_t> counts) { return parts_.emplace_back(std::move(counts)); }

  const char* const name;
  Remainder remainder;
  bool follows_earlier = false;  // The group's earlier collectives have settled when this one has.
  // Makes blocking calls when the request's turn has come, and then notes the other calls.
  std::function<void(Request&, const Communicator&)> first_step;
  mutable c10::SmallVector<Call, 1> calls;

 private:
  // A tensor with no elements matches one of any type. In an uneven all-to-all the peers may have
  // elements for each other, so this rank's type stays.
  static void ignore_empty_types(Call& call) {
    if (call.fusion != nullptr) return;
    if (call.in.count != 0) {
      call.out.type = call.in.type;
    } else if (call.out.count != 0 || call.collective == Collective::all_to_all_v) {
      call.in.type = call.out.type;
    } else {
      call.in.type = call.out.type = DataType::uint8;
    }
  }

  std::list<std::vector<std::size_t>> parts_;
  mutable std::list<Fusion> fusions_;
};

// Plans the sum of a sparse COO tensor over all ranks.
void all_reduce_sparse(Request& request, const at::Tensor& tensor, const Reduction& reduction);

}  // namespace shoal::pytorch
