// The host's part in one GPU call: a state machine, with a call of the CPU engine between steps.
//
// Rank 0 executes every collective, so that the GPU need not switch between processes, and only one
// process opens the others' memory. The receiver executes a send. If the executor cannot reach some
// buffer, or the group spans hosts, the CPU engine runs the whole call on pinned copies.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "cuda/buffer_export.hpp"
#include "shoal/handle.hpp"

namespace shoal::detail::gpu {

// What must end before the next step: a call of the engine, or else the copies to the host.
struct Awaited {
  Handle handle;
  SharedEvent copied{};
};

// One thread at a time may use it.
class CallState {
 public:
  // Throws on a bad argument. If there is a `start`, the stream waits for it first.
  CallState(CommResources& comm, const Call& call, Stream stream, SharedEvent start);
  CallState(const CallState&) = delete;
  CallState& operator=(const CallState&) = delete;

  bool is_collective() const { return call_.id.peer == no_peer; }
  // For a send or receive: whether it may still be waiting for its match.
  bool may_be_unmatched() const;
  // Runs one step, given the error of what the last one awaited. Returns what to await next, or
  // nothing once the call is enqueued or has failed.
  std::optional<Awaited> step(const std::exception_ptr& outcome);
  const std::exception_ptr& error() const { return error_; }

 private:
  using NextWait = std::optional<Awaited>;
  using Step = NextWait (CallState::*)();
  enum class ExecutorReply : std::uint8_t { launched, through_host };

  NextWait then(Handle handle, Step next);
  NextWait begin();
  // A collective.
  NextWait gather_infos();
  NextWait execute_collective();
  // A send, and then a receive.
  NextWait send_info();
  NextWait receive_reply();
  NextWait receive_info();
  NextWait execute_transfer();
  // Every call. The steps from `download` to `upload` are the path through host memory.
  NextWait handle_reply();
  NextWait download();
  NextWait run_on_host();
  NextWait upload();
  NextWait finish();

  Output reply() { return {&reply_, 1, DataType::uint8}; }
  void release_export();
  Error diagnose();
  void fail(const Error& error);

  CommResources& comm_;
  OwnedCall owned_call_;
  DeviceCall call_;
  SharedEvent start_;
  Step next_ = &CallState::begin;
  std::exception_ptr error_;

  std::unique_ptr<BufferExport> export_;
  std::vector<std::byte> message_;   // This rank's `BufferInfo` and extents.
  std::vector<std::byte> messages_;  // On rank 0, those of all ranks.
  BufferInfo sender_info_{};
  int reply_tag_ = 0;
  ExecutorReply reply_ = ExecutorReply::launched;
  StagingBuffers on_host_;
  SharedEvent copied_;
};

}  // namespace shoal::detail::gpu
