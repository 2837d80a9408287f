// Shoal's implementation of c10d::Backend: one rank's view of a PyTorch process group.
#pragma once

#include <c10/util/ScopeExit.h>

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "errors.hpp"
#include "ordered_lock.hpp"
#include "request.hpp"
#include "shoal/communicator.hpp"
#include "work.hpp"
#include "work_list.hpp"

namespace shoal::pytorch {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using Sizes = std::vector<std::int64_t>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;
using StorePointer = c10::intrusive_ptr<c10d::Store>;
using Milliseconds = std::chrono::milliseconds;

// What PyTorch asks of one operation, and the tensors that its profile and its Work show.
struct OpInfo {
  c10d::OpType type;
  const char* title;  // "shoal:" and the call's name.
  at::TensorList inputs;
  at::TensorList results;
  bool is_async = true;
  Milliseconds timeout = c10d::kUnsetTimeout;
  // A call of `shoal.ops` or `shoal.fused`. Nobody sees its Work, and it is too short to record.
  bool is_direct = false;
};

using Lowering = c10::function_ref<void(OpRequest&)>;

// No method needs the GIL, and most may block.
class Backend : public c10d::Backend {
 public:
  using Pointer = c10::intrusive_ptr<c10d::Backend>;
  // Makes a group of this class, or of a derived one, that has no members yet.
  using Factory = c10::intrusive_ptr<Backend> (*)(int rank, int size, std::string name,
                                                  StorePointer store, Milliseconds timeout);

  static c10::intrusive_ptr<Backend> make(int rank, int size, std::string name, StorePointer store,
                                          Milliseconds timeout);
  static Pointer start(Factory factory, const StorePointer& store, int rank, int size,
                       const std::string& name, Milliseconds timeout);
  // Creates the subgroup of `parent` with `ranks`, which include the caller's `own_rank`. `number`
  // tells apart groups with equal ranks. If the parent is null or has failed, the group bootstraps
  // by itself, through the parent's store or else through `store`.
  static Pointer derive(Factory factory, Backend* parent, const StorePointer& store,
                        const std::vector<int>& ranks, int own_rank, int number,
                        Milliseconds timeout);
  // Creates a group that waits for no peer, and refuses calls until `reconfigure`.
  static Pointer without_members(Factory factory, const StorePointer& store, int rank, int size,
                                 const std::string& name, Milliseconds timeout);
  Backend(int rank, int size, std::string name, StorePointer store,
          c10::intrusive_ptr<Options> options);

  // The tag of the collectives that this thread starts. They match only those with the same tag.
  static inline thread_local int collective_tag = 0;
  // Rises whenever any group is made or reconfigured, for those who keep a group's address.
  static inline std::atomic<std::int64_t> membership_changes = 0;
  // Whether a receive's tensor may be larger than its message, as programs for Gloo expect.
  static inline std::atomic<bool> takes_shorter_messages = false;

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "shoal"; }
  // A copy, since older PyTorch writes a split's name and timeout into it.
  c10::intrusive_ptr<Options> getBackendOptions() override;
  // The group's own. A change to their timeout applies from the next call.
  c10::intrusive_ptr<Options> options() const { return options_; }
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

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  std::string get_reconfigure_handle() const override;
  // Blocks until all members have called it. If they do not, the group refuses calls.
  WorkPointer reconfigure(const c10d::ReconfigureOptions& options) override;
#endif
  // How often the group has been reconfigured.
  int generation() const { return generation_; }

  void enableCollectivesTiming() override { times_calls_ = true; }
  // These override in the versions of PyTorch that have them.
  // NOLINTBEGIN(modernize-use-override)
  bool collectivesTimingEnabled() const { return times_calls_ && !accelerator_.is_direct(); }
  bool supportsAbortHooks() const { return true; }
  void registerAbortHook(std::int64_t id, AbortHooks::Hook hook) {
    abort_hooks_->add(id, std::move(hook));
  }
  void unregisterAbortHook(std::int64_t id) { abort_hooks_->remove(id); }
  // NOLINTEND(modernize-use-override)
  const flight_recorder::GroupLabel& label();
  // Finishes the operations whose calls have ended, so that the flight recorder shows them so.
  void poll_pending();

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

  // Every operation goes through here. `lower` checks its arguments and adds its Shoal calls.
  WorkPointer run(const OpInfo& info, Lowering lower);
  // A shorter way for one blocking collective on the tensors' own host memory. Does nothing, and
  // returns false, if the call would have to be ordered after another, or be profiled.
  bool try_run_alone(Call call);
  // The chip whose limits apply, or null.
  const Chip* chip() const { return chip_; }
  // Precedes every operation, and may refuse its tensors.
  virtual void admit(const char* /*call*/, at::TensorList /*inputs*/, at::TensorList /*results*/) {}
  // Refuses a reduction that this backend, or the chip, does not have.
  virtual ReduceSpec reduction_for(Collective collective, const char* call,
                                   const c10d::ReduceOp& op, at::ScalarType scalar) const;

  // PyTorch is renaming these. Both names are defined, so one overrides in every version.
  // NOLINTBEGIN(modernize-use-override)
  WorkPointer all_gather_single(at::Tensor& output, at::Tensor& input,
                                const c10d::AllgatherOptions& options);
  WorkPointer all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options);
  WorkPointer reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                    const c10d::ReduceScatterOptions& options);
  WorkPointer reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& options);
  virtual WorkPointer all_to_all_single(at::Tensor& output, at::Tensor& input, Sizes& output_rows,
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
  // Throws once the group has been shut down, and while it has no members.
  Communicator communicator();

 protected:
  // What makes this group's splits and shrunk groups.
  virtual Factory factory() const { return &make; }
  // Runs when the group is destroyed, and when it leaves its members to be reconfigured.
  virtual void on_close() {}
  template <class CallOptions>
  WorkPointer run(c10d::OpType type, const char* title, at::TensorList inputs,
                  at::TensorList results, const CallOptions& options, Lowering lower) {
    return run({type, title, inputs, results, options.asyncOp, options.timeout}, lower);
  }
  // Whether the communicator came from a parent's, with no start of its own.
  bool is_derived() const { return is_derived_; }

 private:
  static constexpr const char* not_configured =
      "the process group has no members. Call reconfigure first.";

  // Gives the communicators the options' timeout. The caller holds `timeout_mutex_`.
  void apply_timeout();
  // The group's timeout, which the program may just have changed in the options.
  Milliseconds current_timeout() {
    if (options_->timeout != timeout_.load()) {
      const std::lock_guard lock(timeout_mutex_);
      apply_timeout();
    }
    return timeout_;
  }

  WorkPointer run_traced(const OpInfo& info, Lowering lower, OpTrace& trace);
  OpTrace start_trace(const OpInfo& info, const OpRequest& request, const OpContext& context,
                      std::uint64_t collectives, Milliseconds timeout);
  void run_abort_hooks_if_failed();
  // Blocks until the sequencer lets this thread make collectives on the group.
  std::unique_ptr<sequencer::OrderedLock> lock_group(const char* call, Milliseconds timeout);
  void leave_pending(WorkShoal& work, const OpInfo& info, OpRequest& request,
                     const OpContext& context, const OpTrace& trace);
  StatePointer start_async(OpRequest& request, const OpContext& context);
  StatePointer start_on_thread(OpRequest& request, const OpContext& context);
  static Pointer subgroup(Factory factory, Backend* parent, const StorePointer& store,
                          const std::vector<int>& ranks, int own_rank, const std::string& name,
                          Milliseconds timeout);
  static c10::intrusive_ptr<Backend> with_members(Factory factory, const Communicator& group,
                                                  StorePointer store, Milliseconds timeout);
  WorkPointer point_to_point(c10d::OpType type, const char* title, Tensors& tensors, int peer,
                             int tag);

  void lower_all_reduce(OpRequest& request, at::TensorList tensors, const c10d::ReduceOp& op) const;
  void lower_all_gather(OpRequest& request, at::TensorList whole, at::TensorList part) const;
  void lower_reduce_scatter(OpRequest& request, const at::Tensor& part, at::TensorList whole,
                            const c10d::ReduceOp& op) const;
  void lower_gather(OpRequest& request, at::TensorList whole, const at::Tensor& part,
                    int root) const;

  // Waits a few seconds for earlier callbacks, and returns whether no call is left queued.
  bool queued_calls_start_soon(const Communicators& comms);
  // Waits a few seconds for the asynchronous collectives, and returns whether all have ended.
  bool collectives_end_soon();
  // Ends the group's calls and drops its communicators. Later calls fail with `refusal`.
  void close(const Communicators& comms, const char* refusal);
  void leave_members();
  void wait_for_old_callbacks(const Communicator& group);
  void join_members(const Communicator& group, const StorePointer& store, std::int64_t uuid);

  StorePointer store();
  std::vector<std::uint64_t> global_ranks() const;
  // These two add the GPU communicator, if the group has used one.
  Communicators all_comms() { return {communicator(), accelerator_.gpu()}; }
  std::optional<Communicators> comms_if_any();

  const sequencer::GroupId id_;
  const std::string name_;
  const StorePointer first_store_;
  const c10::intrusive_ptr<Options> options_;
  const Chip* const chip_;
  bool is_derived_ = false;
  Accelerator accelerator_;
  std::mutex timeout_mutex_;
  std::atomic<Milliseconds> timeout_;
  std::atomic<std::uint64_t> collectives_ = 0;
  std::atomic<std::uint64_t> transfers_ = 0;
  std::atomic<bool> times_calls_ = false;
  std::atomic<int> generation_ = 0;
  // Shared with queued operations, which may outlive the backend.
  const std::shared_ptr<LongWaits> long_waits_ = std::make_shared<LongWaits>(options_);
  const std::shared_ptr<AbortHooks> abort_hooks_ = std::make_shared<AbortHooks>();
  const std::shared_ptr<WorkList> pending_collectives_ = std::make_shared<WorkList>();
  const std::shared_ptr<WorkList> pending_p2p_ = std::make_shared<WorkList>();

  mutable std::once_flag handle_made_;
  mutable std::string handle_;
  std::mutex reconfigure_mutex_;
  std::set<std::int64_t> used_uuids_;

  std::mutex mutex_;
  std::optional<Communicator> communicator_;
  const char* refusal_ = nullptr;  // Why the group refuses calls, if it does.
  StorePointer store_;             // It has keys of its own for each reconfiguration.
  // One for each generation. They are kept, so that calls can use the latest without the lock.
  std::vector<std::shared_ptr<const flight_recorder::GroupLabel>> labels_;
  std::atomic<const flight_recorder::GroupLabel*> label_ = nullptr;
  std::string label_suffix_;
  std::map<std::vector<int>, int> splits_;  // Counts the splits of each set of ranks.
  std::optional<WorkStates> coalescing_;
};

}  // namespace shoal::pytorch
