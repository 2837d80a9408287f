#include "cuda/call_state.hpp"

#include <cstring>
#include <utility>

#include "base/fail.hpp"
#include "cuda/executor.hpp"
#include "fused/fusions.hpp"

namespace shoal::detail::gpu {
namespace {

// An error that already names its call, and so is reported as it is.
struct DiagnosedError {
  Error error;
};

DeviceBuffer device_buffer(DeviceApi& device, const Call& call, const char* name,
                           const std::byte* data, std::size_t bytes) {
  if (bytes == 0) return {};
  const std::optional<DeviceAllocation> allocation = device.find(data);
  if (!allocation) {
    fail(ErrorCode::invalid_argument, "{}: the {} is not in the memory of this rank's GPU.",
         to_string(call.collective), name);
  }
  // Only a shareable allocation has a known end: virtual memory may go on in the next mapping.
  const auto room = static_cast<std::size_t>(allocation->base + allocation->bytes - data);
  if (allocation->shareable && bytes > room) {
    fail(ErrorCode::invalid_argument, "{}: the {} has {} bytes, but its allocation ends after {}.",
         to_string(call.collective), name, bytes, room);
  }
  return {const_cast<std::byte*>(data), bytes, *allocation};
}

// Calls `visit(role, name, buffer)` for the buffers that a fusion adds to its call. False for a
// fusion that has no CUDA kernel.
template <class Visit>
bool for_each_buffer(Fusion& fusion, Visit visit) {
  if (auto* add = std::get_if<AddArguments>(&fusion)) {
    visit(role::operand, "addend", add->addend);
    visit(role::intermediate, "gathered output", add->gathered);
    return true;
  }
  if (auto* norm = std::get_if<AddRmsNormArguments>(&fusion)) {
    visit(role::operand, "residual", norm->residual);
    visit(role::per_column, "weight", norm->weight);
    visit(role::intermediate, "sum", norm->sum);
    return true;
  }
  return false;
}

void check_has_kernel(const Call& call) {
  Fusion fusion = *call.fusion;
  if (for_each_buffer(fusion, [](auto&&...) {})) return;
  const FusionTraits& traits = fusion_table()[find_fusion(call)];
  if (traits.is_routed()) {
    fail(ErrorCode::unsupported, "{} runs only on the CPU. Copy its buffers to the host.",
         traits.name);
  }
  fail(ErrorCode::unsupported, "{} runs only on the CPU. On a GPU, make the {} and the {} apart.",
       traits.name, traits.arithmetic, to_string(call.collective));
}

CallBuffers buffers_of(DeviceApi& device, const Call& call, const CheckedCall& checked) {
  CallBuffers buffers;
  if (call.fusion == nullptr) {
    buffers[role::in] = device_buffer(device, call, "input", checked.in, checked.in_bytes);
    buffers[role::out] = device_buffer(device, call, "output", checked.out, checked.out_bytes);
    return buffers;
  }
  const auto add = [&](role::Role role, const char* name, Input buffer) {
    buffers[role] = device_buffer(device, call, name, static_cast<const std::byte*>(buffer.data),
                                  buffer.count * size_of(buffer.type));
  };
  add(role::in, "input", call.in);
  add(role::out, "output", call.out);
  Fusion fusion = *call.fusion;
  for_each_buffer(fusion, add);
  return buffers;
}

}  // namespace

CallState::CallState(CommResources& comm, const Call& call, Stream stream, SharedEvent start)
    : comm_(comm), owned_call_(call), start_(std::move(start)) {
  if (call.fusion != nullptr) check_has_kernel(call);
  CheckedCall checked = check_call(call, comm.rank, comm.size);
  if (is_uneven(call.collective)) checked.signature = checked.signature.with_type(call.in.type);
  const bool transfers = is_point_to_point(call.collective);
  std::vector<Extent> extents(transfers ? 2 : 2 * comm.size);
  find_extents(call, checked, comm.rank, extents);
  const CallId id{checked.signature.with_tag(static_cast<std::uint32_t>(call.tag)), 0,
                  transfers ? call.peer : no_peer};
  call_ = {id, buffers_of(comm.device, call, checked), owned_call_->fusion, std::move(extents),
           stream};
}

std::optional<Awaited> CallState::step(const std::exception_ptr& outcome) {
  try {
    try {
      if (outcome) std::rethrow_exception(outcome);
    } catch (const Error& symptom) {
      // A send or receive fails alone if it is cancelled, or its peer goes while nobody waits.
      if (!is_collective() && !comm_.control.error() && !comm_.replies.error()) {
        release_export();
        on_host_ = {};
        error_ = outcome;
        return std::nullopt;
      }
      throw DiagnosedError{comm_.spans_hosts ? symptom : comm_.sync.explain(call_.id, symptom)};
    }
    return (this->*next_)();
  } catch (...) {
    fail(diagnose());
    return std::nullopt;
  }
}

bool CallState::may_be_unmatched() const {
  return comm_.spans_hosts || next_ == &CallState::execute_transfer ||
         (export_ != nullptr && export_->is_unclaimed());
}

CallState::NextWait CallState::then(Handle handle, Step next) {
  next_ = next;
  return Awaited{std::move(handle)};
}

CallState::NextWait CallState::begin() {
  if ((error_ = comm_.error())) return std::nullopt;
  if (is_collective()) call_.id.number = comm_.sync.start(call_.id.signature);
  if (start_) comm_.device.wait(call_.stream, start_.get());
  if (comm_.spans_hosts) return download();
  if (is_collective()) return gather_infos();
  return owned_call_->collective == Collective::send ? send_info() : receive_info();
}

// The messages have the same size in every collective, so that a mismatch is found by this layer,
// which knows the user's call, and not by the engine.
CallState::NextWait CallState::gather_infos() {
  const auto extents = std::as_bytes(std::span(call_.extents));
  message_.resize(sizeof(BufferInfo) + extents.size());
  const AsyncCalls calls = comm_.control.async();
  if (comm_.rank == 0) {
    messages_.resize(message_.size() * comm_.size);
    return then(calls.gather(message_, messages_, 0), &CallState::execute_collective);
  }
  export_ = std::make_unique<BufferExport>(comm_, call_, 0);
  std::memcpy(message_.data(), &export_->info(), sizeof(BufferInfo));
  std::memcpy(message_.data() + sizeof(BufferInfo), extents.data(), extents.size());
  calls.gather(message_, Output(), 0);
  return then(calls.broadcast(reply(), 0), &CallState::handle_reply);
}

CallState::NextWait CallState::execute_collective() {
  std::vector<PeerExport> peers;
  peers.reserve(comm_.size);
  for (int rank = 1; rank < comm_.size; ++rank) {
    const auto* info = reinterpret_cast<const BufferInfo*>(&messages_[rank * message_.size()]);
    if (info->signature != call_.id.signature) {
      throw DiagnosedError{comm_.sync.explain(
          call_.id, comm_.sync.error(call_.id, ErrorCode::mismatch, "the ranks' calls differ."))};
    }
    peers.push_back({info, {reinterpret_cast<const Extent*>(info + 1), call_.extents.size()}});
  }
  const auto flows =
      call_.fusion != nullptr ? std::span<const Dataflow>() : comm_.flows(call_.id.signature);
  if (!execute(comm_, call_, flows, peers)) reply_ = ExecutorReply::through_host;
  return then(comm_.control.async().broadcast(reply(), 0), &CallState::handle_reply);
}

CallState::NextWait CallState::send_info() {
  export_ = std::make_unique<BufferExport>(comm_, call_, owned_call_->peer);
  reply_tag_ = export_->info().reply_tag;
  const Input bytes(&export_->info(), sizeof(BufferInfo), DataType::uint8);
  return then(comm_.control.async().send(bytes, owned_call_->peer, owned_call_->tag),
              &CallState::receive_reply);
}

CallState::NextWait CallState::receive_reply() {
  return then(comm_.replies.async().recv(reply(), owned_call_->peer, reply_tag_),
              &CallState::handle_reply);
}

CallState::NextWait CallState::receive_info() {
  const Output bytes(&sender_info_, sizeof(BufferInfo), DataType::uint8);
  return then(comm_.control.async().recv(bytes, owned_call_->peer, owned_call_->tag),
              &CallState::execute_transfer);
}

CallState::NextWait CallState::execute_transfer() {
  call_.id.peer = sender_info_.rank;
  reply_tag_ = sender_info_.reply_tag;
  const Signature ours = call_.id.signature;
  if (sender_info_.signature.count() != ours.count() ||
      sender_info_.signature.type() != ours.type()) {
    throw DiagnosedError{comm_.sync.error(
        call_.id, ErrorCode::mismatch,
        fmt::format("{} sent {}, but {} expects {}. A receive must have the sender's type and "
                    "count.",
                    comm_.sync.name_of(call_.id.peer), sender_info_.signature.arguments(),
                    comm_.sync.name_of(comm_.rank), ours.arguments()))};
  }
  if (owned_call_->source != nullptr) *owned_call_->source = call_.id.peer;
  const Dataflow flow{{{1, 0}}, {{0, 0}}};
  const std::array<Extent, 2> extents{{{0, call_.buffers[role::out].bytes}, {}}};
  const PeerExport sender{&sender_info_, extents};
  if (!execute(comm_, call_, {&flow, 1}, {&sender, 1})) reply_ = ExecutorReply::through_host;
  return then(comm_.replies.async().send(reply(), call_.id.peer, reply_tag_),
              &CallState::handle_reply);
}

CallState::NextWait CallState::handle_reply() {
  release_export();
  return reply_ == ExecutorReply::launched ? finish() : download();
}

CallState::NextWait CallState::download() {
  for (int each = 0; each < role::count; ++each) {
    on_host_[each] =
        comm_.pools->stage(call_.stream, call_.buffers[each].bytes, MemoryKind::pinned_host);
  }
  copy_inputs(comm_.device, call_, on_host_);
  copied_ = comm_.pools->record(call_.stream);
  next_ = &CallState::run_on_host;
  return Awaited{{}, copied_};
}

CallState::NextWait CallState::run_on_host() {
  if (const std::exception_ptr error = comm_.error()) {
    on_host_ = {};
    error_ = error;
    return std::nullopt;
  }
  // The event has passed, unless a fault has ended the work, which this then reports.
  comm_.device.synchronize(copied_.get());
  Call call = *owned_call_;
  if (!is_collective()) call.peer = call_.id.peer;
  call.in.data = on_host_[role::in].get();
  call.out.data = on_host_[role::out].get();
  Fusion fusion = call.fusion != nullptr ? *call.fusion : Fusion();
  for_each_buffer(fusion, [&](role::Role role, const char* /*name*/, auto& buffer) {
    buffer.data = on_host_[role].get();
  });
  if (call.fusion != nullptr) call.fusion = &fusion;
  if (is_collective() || comm_.spans_hosts) {
    return then(comm_.control.async().run(call), &CallState::upload);
  }
  // The `BufferInfo` has already matched the two ends, so the data needs only a private tag.
  call.tag = reply_tag_ + 1;
  call.source = nullptr;
  return then(comm_.replies.async().run(call), &CallState::upload);
}

CallState::NextWait CallState::upload() {
  copy_outputs(comm_.device, call_, on_host_);
  return finish();
}

CallState::NextWait CallState::finish() {
  on_host_ = {};
  if (is_collective()) comm_.sync.finish(call_.id.number);
  return std::nullopt;
}

void CallState::release_export() {
  if (const auto ending = std::move(export_)) ending->release();
}

// Words the exception that is being handled as this call's error.
Error CallState::diagnose() {
  SyncState& sync = comm_.sync;
  const CallId& id = call_.id;
  const auto own = [&](ErrorCode code, const char* what) {
    return sync.error(id, code, fmt::format("{} failed: {}", sync.name_of(comm_.rank), what));
  };
  try {
    throw;
  } catch (const DiagnosedError& diagnosed) {
    return diagnosed.error;
  } catch (const ExportRevoked&) {
    return sync.explain(id, own(ErrorCode::aborted, "a peer took back its buffers."));
  } catch (const UnequalParts& parts) {
    const DataType type = id.signature.type();
    return sync.error(
        id, ErrorCode::mismatch,
        fmt::format("{0} sends {1} x {2} to {3}, which expects {4} x {2}. The two ends of each "
                    "part must give the same count.",
                    sync.name_of(parts.sender), parts.sent_bytes / size_of(type), to_string(type),
                    sync.name_of(parts.receiver), parts.expected_bytes / size_of(type)));
  } catch (const Error& error) {
    return own(error.code(), error.what());
  } catch (const std::exception&) {
    return own(ErrorCode::system, "it ran out of memory.");
  }
}

void CallState::fail(const Error& error) {
  error_ = comm_.fail(error);
  try {
    release_export();
  } catch (const Error& second) {
    comm_.fail(second);
  }
  on_host_ = {};
}

}  // namespace shoal::detail::gpu
