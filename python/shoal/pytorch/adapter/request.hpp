// One PyTorch operation, lowered to a list of Shoal's calls.
#pragma once

#include <functional>
#include <vector>

#include "elements.hpp"
#include "shoal/call.hpp"
#include "shoal/handle.hpp"
#include "work_state.hpp"

namespace shoal::pytorch {

// The methods of `Calls` only record a call here. So a bad argument in the last call is refused
// before the first has sent anything.
class OpRequest : public Calls<OpRequest> {
 public:
  OpRequest(const char* name, StartMode mode) : name(name), mode(mode), finalizer(name, mode) {}

  void run(const Call& call) const {
    const bool needs_copy =
        call.fusion != nullptr || (copies_parts_ && traits_of(call.collective).is_uneven);
    calls.push_back(needs_copy ? *copies_.emplace_back(call) : call);
    if (call.in.count == 0 || call.out.count == 0) ignore_empty_types(calls.back());
    if (call.in.type == DataType::boolean || call.out.type == DataType::boolean) {
      move_bool_as_bytes(calls.back());
    }
  }
  TensorBuffers& buffers() { return finalizer.buffers; }
  // Promises that the arrays behind the calls' `Parts` outlive `Backend::run`.
  void borrow_parts() { copies_parts_ = mode == StartMode::queued; }

  const char* const name;
  const StartMode mode;
  Finalizer finalizer;
  // Whether the results' version counters rise. They must rise only where Gloo's do, since programs
  // depend on that, as DDP does for its buffers.
  bool bumps_versions = false;
  bool follows_earlier = false;  // It finishes only after the group's earlier collectives.
  // If set, this runs at the operation's start. It makes blocking calls, and then records the rest.
  std::function<void(OpRequest&, const Communicator&)> first_step;
  mutable c10::SmallVector<Call, 1> calls;
  std::optional<Handle> started;  // The only call, if that has been started ahead of its state.

 private:
  // A tensor with no elements matches one of any type. In an uneven all-to-all the peers may have
  // elements for each other, so this rank's type stays.
  static void ignore_empty_types(Call& call) {
    if (call.fusion != nullptr || call.quantization != Quantization::none) return;
    if (call.in.count != 0) {
      call.out.type = call.in.type;
    } else if (call.out.count != 0 || call.collective == Collective::all_to_all_v) {
      call.in.type = call.out.type;
    } else {
      call.in.type = call.out.type = DataType::uint8;
    }
  }

  // Programs send a mask as bool and receive it as uint8, or the reverse, as Gloo allows.
  static void move_bool_as_bytes(Call& call) {
    if (call.fusion != nullptr || traits_of(call.collective).reduces) return;
    if (call.in.type == DataType::boolean) call.in.type = DataType::uint8;
    if (call.out.type == DataType::boolean) call.out.type = DataType::uint8;
  }

  bool copies_parts_ = true;
  mutable std::vector<OwnedCall> copies_;  // They own the parts and fusions that `calls` point to.
};

// Lowers the sum of a sparse COO tensor over all ranks.
void all_reduce_sparse(OpRequest& request, const at::Tensor& tensor, const ReduceSpec& reduction);

}  // namespace shoal::pytorch
