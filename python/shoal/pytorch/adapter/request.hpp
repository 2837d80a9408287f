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
    if (call.fusion != nullptr) calls.back().fusion = &fusions_.emplace_back(*call.fusion);
  }
  Buffers& buffers() { return remainder.buffers; }
  // Keeps the counts of an uneven call until it has started.
  Parts keep(std::vector<std::size_t> counts) { return parts_.emplace_back(std::move(counts)); }

  const char* const name;
  Remainder remainder;
  Jobs earlier;             // Must have settled when this one has.
  bool must_block = false;  // Even if PyTorch asks for an asynchronous call.
  mutable c10::SmallVector<Call, 1> calls;

 private:
  std::list<std::vector<std::size_t>> parts_;
  mutable std::list<Fusion> fusions_;
};

// Notes the sum of a sparse COO tensor over all ranks. It first exchanges sizes, which blocks.
void all_reduce_sparse(Request& request, const Communicator& communicator, const at::Tensor& tensor,
                       const Reduction& reduction);

}  // namespace shoal::pytorch
