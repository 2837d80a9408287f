#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "errors.hpp"
#include "pending_jobs.hpp"
#include "request.hpp"
#include "shoal/communicator.hpp"
#include "work.hpp"

namespace shoal::pytorch {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using Sizes = std::vector<std::int64_t>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;
using StorePointer = c10::intrusive_ptr<c10d::Store>;
using Milliseconds = std::chrono::milliseconds;

// A process group on a communicator. No method needs the GIL, and most may block.
class Backend final : public c10d::Backend {
 public:
  using Pointer = c10::intrusive_ptr<c10d::Backend>;

  static Pointer start(const StorePointer& store, int rank, int size, const std::string& name,
                       Milliseconds timeout);
  // The group of `ranks` of `parent`, among which the caller is `own_rank`, and which is group
  // `number` of those with these ranks. Without a sound parent it starts afresh, through the
  // parent's store or else `store`.
  static Pointer derive(Backend* parent, const StorePointer& store, const std::vector<int>& ranks,
                        int own_rank, int number, Milliseconds timeout);
  Backend(const Communicator& communicator, StorePointer store, Milliseconds timeout,
          const Chip* chip);

  // Of the collectives that this thread starts. They match only those with the same tag.
  static inline thread_local int collective_tag = 0;

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "shoal"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(Milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return collectives_; }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

  bool supportsSplitting() const override { return true; }
  Pointer split(const StorePointer& store, const std::vector<int>& ranks,
                const c10::intrusive_ptr<Options>& options) override;
  bool supportsShrinking() const override { return true; }
  Pointer shrink(const Sizes& excluded, int flags,
                 const c10::intrusive_ptr<Options>& options) override;

  // Calls start at once, so grouping them only gives one Work for all. supportsCoalescing stays
  // false, for batch_isend_irecv to return a Work for each operation, as it does with Gloo.
  void startCoalescing() override;
  WorkPointer endCoalescing() override;

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPointer allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }
  WorkPointer allreduce_coalesced(Tensors& tensors,
                                  const c10d::AllreduceCoalescedOptions& options) override;
  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPointer reduce_scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ReduceScatterOptions& options) override;
  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPointer allgather(TensorLists& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override;
  WorkPointer allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                  const c10d::AllgatherOptions& options) override;
  WorkPointer gather(TensorLists& outputs, Tensors& inputs,
                     const c10d::GatherOptions& options) override;
  WorkPointer scatter(Tensors& outputs, TensorLists& inputs,
                      const c10d::ScatterOptions& options) override;
  WorkPointer alltoall(Tensors& outputs, Tensors& inputs,
                       const c10d::AllToAllOptions& options) override;
  WorkPointer barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool names_all_ranks) override;
  WorkPointer send(Tensors& tensors, int to, int tag) override;
  WorkPointer recv(Tensors& tensors, int from, int tag) override;
  WorkPointer recvAnysource(Tensors& tensors, int tag) override;

  // Blocks. `name` is that of a fused call, and the tensors are as in `Fusion`.
  void fuse(const std::string& name, const at::Tensor& in, const at::Tensor& operand,
            const std::optional<at::Tensor>& per_column, const at::Tensor& out,
            const std::optional<at::Tensor>& intermediate, bool is_transposed, float epsilon);

  // PyTorch is renaming these. Both names are here, and whichever a version has is overridden.
  // NOLINTBEGIN(modernize-use-override)
  WorkPointer all_gather_single(at::Tensor& output, at::Tensor& input,
                                const c10d::AllgatherOptions& options);
  WorkPointer all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options);
  WorkPointer reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                    const c10d::ReduceScatterOptions& options);
  WorkPointer reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& options);
  WorkPointer all_to_all_single(at::Tensor& output, at::Tensor& input, Sizes& output_rows,
                                Sizes& input_rows, const c10d::AllToAllOptions& options);
  WorkPointer gather_single(at::Tensor& output, at::Tensor& input,
                            const c10d::GatherOptions& options);

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input,
                              const c10d::AllgatherOptions& options) {
    return all_gather_single(output, input, options);
  }
  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
    return all_gather_single_coalesced(outputs, inputs, options);
  }
  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) {
    return reduce_scatter_single(output, input, options);
  }
  WorkPointer reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& options) {
    return reduce_scatter_single_coalesced(outputs, inputs, options);
  }
  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_rows,
                            Sizes& input_rows, const c10d::AllToAllOptions& options) {
    return all_to_all_single(output, input, output_rows, input_rows, options);
  }
  // NOLINTEND(modernize-use-override)

 private:
  // How PyTorch asks for a call, and what it is to see of it.
  struct Order {
    c10d::OpType type;
    const char* title;  // "shoal:" and the call's name.
    at::TensorList inputs;
    at::TensorList results;
    bool is_async = true;
    Milliseconds timeout = c10d::kUnsetTimeout;
  };
  using Plan = c10::function_ref<void(Request&)>;

  // Lets a blocking call wait longer than the group's timeout, for as long as this lives.
  class Extension {
   public:
    Extension(const Backend& backend, const Carrier& carrier, Milliseconds limit);
    Extension(const Extension&) = delete;
    Extension& operator=(const Extension&) = delete;
    ~Extension();

   private:
    const Backend& backend_;
    const Carrier* extended_ = nullptr;
  };

  template <class CallOptions>
  WorkPointer run(c10d::OpType type, const char* title, at::TensorList inputs,
                  at::TensorList results, const CallOptions& options, Plan plan) {
    return run({type, title, inputs, results, options.asyncOp, options.timeout}, plan);
  }
  WorkPointer run(const Order& order, Plan plan);
  // Nothing if the tensors are on the CPU.
  std::optional<Streams> prepare(const Order& order, Request& request, Carrier& carrier);
  // Blocks until the calls and callbacks that precede a collective are out of its way.
  std::unique_ptr<sequencer::Turn> await_turn(const char* call, Milliseconds timeout);
  std::shared_ptr<Job> start_job(Request&& request, const Carrier& carrier,
                                 const std::optional<Streams>& streams, std::optional<Hurry> hurry,
                                 bool may_queue);
  std::shared_ptr<Job> start_on_thread(Request&& request, const Carrier& carrier,
                                       const std::optional<Streams>& streams,
                                       std::optional<Hurry> hurry);
  static Pointer subgroup(Backend* parent, const StorePointer& store, const std::vector<int>& ranks,
                          int own_rank, const std::string& name, Milliseconds timeout);
  WorkPointer transfer(c10d::OpType type, const char* title, Tensors& tensors, int peer, int tag);

  void plan_all_reduce(Request& request, at::TensorList tensors, const c10d::ReduceOp& op) const;
  void plan_all_gather(Request& request, at::TensorList whole, at::TensorList part) const;
  void plan_reduce_scatter(Request& request, const at::Tensor& part, at::TensorList whole,
                           const c10d::ReduceOp& op) const;
  void plan_gather(Request& request, at::TensorList whole, const at::Tensor& part, int root) const;

  // Throws once the group has been shut down.
  Communicator communicator();
  std::optional<Communicator> communicator_if_any();
  // With all that the group has used.
  std::optional<Carrier> carrier_if_any();

  const sequencer::GroupId id_;
  const StorePointer store_;
  const Chip* const chip_;
  Accelerator accelerator_;
  std::atomic<Milliseconds> timeout_;
  std::atomic<std::uint64_t> collectives_ = 0;
  // Shared with the calls that have queued, which may outlive this.
  const std::shared_ptr<PendingJobs> collective_jobs_ = std::make_shared<PendingJobs>();
  const std::shared_ptr<PendingJobs> transfer_jobs_ = std::make_shared<PendingJobs>();

  std::mutex mutex_;
  std::optional<Communicator> communicator_;
  bool refuses_calls_ = false;
  std::map<std::vector<int>, int> splits_;  // How many there have been of each set of ranks.
  std::optional<Jobs> coalescing_;
};

}  // namespace shoal::pytorch
