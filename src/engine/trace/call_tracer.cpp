#include "engine/trace/call_tracer.hpp"

#include <fmt/core.h>

#include "base/log.hpp"
#include "engine/progress/task.hpp"
#include "engine/trace/trace_file.hpp"
#include "engine/trace/trace_names.hpp"
#include "fused/fusions.hpp"
#include "shoal/error.hpp"
#include "support/printable.hpp"

namespace shoal::detail {
namespace {

using trace_format::CallRecord;

// A routed call's arguments have yet to be checked, so a value may be out of range.
template <class Enum>
trace_format::Name name_at(const std::vector<trace_format::Name>& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : 0;
}

trace_format::Name call_name(const TraceNames& names, const Call& call) {
  return call.fusion != nullptr ? name_at(names.fusions, find_fusion(call))
                                : name_at(names.collectives, call.collective);
}

// The larger of the rank's two buffers, or for a routed call its input.
std::uint64_t traced_bytes(const Request& request) {
  if (request.checked.signature.is_routed())
    return request.call->in.count * size_of(request.call->in.type);
  return std::max(request.checked.in_bytes, request.checked.out_bytes);
}

// Whether other ranks need this call to have started, and whether it needs theirs. `shoal trace`
// aligns clocks by that. An empty or uneven call may complete without hearing from some ranks.
std::uint8_t dependency_flags(const Request& request, int rank) {
  const Call& call = *request.call;
  if (is_point_to_point(call.collective)) {
    return CallRecord::transfer |
           (call.collective == Collective::send ? CallRecord::source : CallRecord::sink);
  }
  const bool always_meets =
      call.collective == Collective::barrier || request.checked.signature.is_routed();
  if (request.checked.bytes == 0 && !always_meets) return 0;
  const CollectiveTraits& traits = traits_of(call.collective);
  const auto takes_part = [&](BufferTraits buffer) {
    return buffer.use != BufferTraits::Use::on_root || rank == call.peer;
  };
  return (takes_part(traits.input) ? CallRecord::source : 0) |
         (takes_part(traits.output) ? CallRecord::sink : 0);
}

ErrorCode traced_code(const std::exception_ptr& thrown) try {
  std::rethrow_exception(thrown);
} catch (const Error& error) {
  return error.code();
} catch (const std::exception&) {
  return ErrorCode::system;
}

}  // namespace

CallTracer::CallTracer(TraceFile* file, bool logs, const GroupInfo& group)
    : file_(file),
      logs_(logs),
      names_(TraceNames::get()),
      id_(group.id),
      name_(group.name),
      members_(group.members.begin(), group.members.end()),
      rank_(group.rank),
      spans_hosts_(group.spans_hosts) {}

CallTracer::~CallTracer() {
  if (group_record_ != nullptr) file_->release(*group_record_);
}

CallRecord CallTracer::record_of(const Request& request) const {
  const Call& call = *request.call;
  const Collective collective = call.collective;
  CallRecord record{};
  record.group = id_;
  record.bytes = traced_bytes(request);
  record.peer = has_root(collective) || is_point_to_point(collective) ? job_rank(call.peer) : -1;
  record.tag = call.tag;
  record.name = call_name(names_, call);
  if (collective != Collective::barrier) {
    // The signature of an all_to_all_v has no type.
    const bool is_typed = collective != Collective::all_to_all_v;
    record.type = name_at(names_.types, is_typed ? request.checked.signature.type() : call.in.type);
  }
  if (reduces(collective)) record.op = name_at(names_.ops, call.op);
  record.quantization = name_at(names_.quantizations, call.quantization);
  record.flags = dependency_flags(request, rank_);
  if (request.task->is_async()) record.flags |= CallRecord::async;
  record.start = TraceFile::now();
  return record;
}

void CallTracer::on_submit(Request& request) {
  request.tracer = this;
  if (logs_ && is_point_to_point(request.call->collective)) log(request, 0, 0);
  if (file_ == nullptr) return;
  if (group_record_ == nullptr) {
    trace_format::GroupRecord group{.serial = 0, .id = id_, .name_bytes = name_.size(), .name = {}};
    name_.copy(group.name.data(), group.name.size());
    group_record_ = file_->add(group);
  }
  request.record = file_->add(record_of(request));
}

void CallTracer::on_begin(Request& request, std::uint64_t number, Signature signature) {
  request.number = number;
  trace_format::Name algorithm = 0;
  if (signature.is_routed()) {
    algorithm = spans_hosts_ && signature.algorithm() == 0 ? names_.relayed : names_.direct;
  } else {
    algorithm = name_at(names_.algorithms.at(static_cast<std::size_t>(signature.collective())),
                        signature.algorithm());
  }
  if (logs_) log(request, number, algorithm);
  if (request.record == nullptr) return;
  request.record->number = number;
  request.record->algorithm = algorithm;
  file_->save(*request.record);
}

void CallTracer::on_end(Request& request, const std::exception_ptr& error) {
  const bool is_transfer = is_point_to_point(request.call->collective);
  if (logs_ && !is_transfer && request.number == 0) log(request, 0, 0);
  if (request.record == nullptr) return;
  CallRecord& record = *request.record;
  record.end = TraceFile::now();
  if (is_transfer && !error) {
    record.number = request.number + 1;
    record.peer = job_rank(request.peer);
  }
  // Last, since the process may be killed at any instruction.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  record.outcome = error ? name_at(names_.outcomes, traced_code(error)) : names_.outcomes.front();
  file_->save(record);
  file_->release(record);
}

// `number` is 0 for a transfer, and for a collective that failed before it began.
void CallTracer::log(const Request& request, std::uint64_t number,
                     trace_format::Name algorithm) const try {
  const Call& call = *request.call;
  std::string line = fmt::format("\"{}\": rank {}", printable(name_), rank_);
  if (job_rank(rank_) != rank_) line += fmt::format(" ({} in the job)", job_rank(rank_));
  line += ": " + names_[call_name(names_, call)];
  if (number != 0) line += fmt::format(" #{}", number);
  if (is_point_to_point(call.collective)) {
    line += call.collective == Collective::send ? " to " : " from ";
    line += call.peer == any_source ? "any rank" : fmt::format("rank {}", call.peer);
  }
  const std::string arguments = request.checked.signature.with_tag(call.tag).arguments();
  if (!arguments.empty()) line += ", " + arguments;
  if (call.collective != Collective::barrier)
    line += fmt::format(", {} bytes", traced_bytes(request));
  if (!is_point_to_point(call.collective))
    line += number != 0 ? ", by " + names_[algorithm] : ", failed before it began";
  print_log_line("debug", line);
} catch (const std::bad_alloc&) {
  warn("a message was lost for lack of memory.");
}

}  // namespace shoal::detail
