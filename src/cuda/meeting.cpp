#include "cuda/meeting.hpp"

#include <cstring>
#include <utility>

#include "base/fail.hpp"
#include "engine/progress/task.hpp"
#include "fused/fusions.hpp"

namespace shoal::detail::gpu {
namespace {

// An error that already names its call.
struct Fault {
  Error error;
};

Buffer device_buffer(Device& device, const Call& call, const char* name, const std::byte* data,
                     std::size_t bytes) {
  if (bytes == 0) return {};
  const std::optional<Allocation> allocation = device.find(data);
  if (!allocation) {
    fail(ErrorCode::invalid_argument, "{}: the {} is not in the memory of this rank's GPU.",
         to_string(call.collective), name);
  }
  // Memory of other kinds may go on in the next mapping.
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
  fail(ErrorCode::unsupported, "{} runs only on the CPU. On a GPU, make the {} and the {} apart.",
       traits.name, traits.arithmetic, to_string(call.collective));
}

Buffers buffers_of(Device& device, const Call& call, const CheckedCall& checked) {
  Buffers buffers;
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

Meeting::Meeting(Site& site, const Call& call, Stream stream, SharedEvent start)
    : site_(site), call_(call), start_(std::move(start)) {
  if (call.fusion != nullptr) check_has_kernel(call);
  CheckedCall checked = check_call(call, site.rank, site.size);
  if (is_uneven(call.collective)) checked.signature = checked.signature.with_type(call.in.type);
  const bool transfers = is_point_to_point(call.collective);
  std::vector<Extent> extents(transfers ? 2 : 2 * site.size);
  find_extents(call, checked, site.rank, extents);
  request_ = {transfers ? Label{checked.signature.with_tag(static_cast<std::uint32_t>(call.tag)), 0,
                                call.peer}
                        : Label{checked.signature.with_tag(static_cast<std::uint32_t>(call.tag))},
              buffers_of(site.device, call, checked),
              call.fusion != nullptr ? std::optional(*call.fusion) : std::nullopt,
              std::move(extents), stream};
}

std::optional<Awaited> Meeting::step(const std::exception_ptr& outcome) {
  try {
    try {
      if (outcome) std::rethrow_exception(outcome);
    } catch (const Error& symptom) {
      // A send or receive fails alone if it is cancelled, or its peer goes while nobody waits.
      if (!is_collective() && !site_.carrier.error() && !site_.answers.error()) {
        settle_loan();
        on_host_ = {};
        error_ = outcome;
        return std::nullopt;
      }
      throw Fault{site_.spans_hosts ? symptom : site_.board.explain(request_.label, symptom)};
    }
    return (this->*next_)();
  } catch (...) {
    fail(diagnose());
    return std::nullopt;
  }
}

bool Meeting::may_be_unmatched() const {
  return site_.spans_hosts || next_ == &Meeting::serve_sender ||
         (loan_ != nullptr && loan_->is_offered());
}

Meeting::Wait Meeting::then(Handle handle, Step next) {
  next_ = next;
  return Awaited{std::move(handle)};
}

Meeting::Wait Meeting::begin() {
  if ((error_ = site_.error())) return std::nullopt;
  if (is_collective()) request_.label.number = site_.board.start(request_.label.signature);
  if (start_) site_.device.wait(request_.stream, start_.get());
  if (site_.spans_hosts) return download();
  if (is_collective()) return gather_offers();
  return call_->collective == Collective::send ? send_offer() : receive_offer();
}

// The messages have one size in every collective, so that it is we who find a mismatch.
Meeting::Wait Meeting::gather_offers() {
  const auto extents = std::as_bytes(std::span(request_.extents));
  message_.resize(sizeof(Offer) + extents.size());
  const AsyncCalls calls = site_.carrier.async();
  if (site_.rank == 0) {
    messages_.resize(message_.size() * site_.size);
    return then(calls.gather(message_, messages_, 0), &Meeting::lead);
  }
  loan_ = std::make_unique<Loan>(site_, request_, 0);
  std::memcpy(message_.data(), &loan_->offer(), sizeof(Offer));
  std::memcpy(message_.data() + sizeof(Offer), extents.data(), extents.size());
  calls.gather(message_, Output(), 0);
  return then(calls.broadcast(answer(), 0), &Meeting::follow_answer);
}

Meeting::Wait Meeting::lead() {
  std::vector<Lender> lenders;
  lenders.reserve(site_.size);
  for (int rank = 1; rank < site_.size; ++rank) {
    const auto* offer = reinterpret_cast<const Offer*>(&messages_[rank * message_.size()]);
    if (offer->signature != request_.label.signature) {
      throw Fault{site_.board.explain(
          request_.label,
          site_.board.error(request_.label, ErrorCode::mismatch, "the ranks' calls differ."))};
    }
    lenders.push_back(
        {offer, {reinterpret_cast<const Extent*>(offer + 1), request_.extents.size()}});
  }
  const auto flows =
      request_.fusion ? std::span<const Flow>() : site_.flows(request_.label.signature);
  if (!execute(site_, request_, flows, lenders)) answer_ = Answer::through_host;
  return then(site_.carrier.async().broadcast(answer(), 0), &Meeting::follow_answer);
}

Meeting::Wait Meeting::send_offer() {
  loan_ = std::make_unique<Loan>(site_, request_, call_->peer);
  answer_tag_ = loan_->offer().answer_tag;
  const Input bytes(&loan_->offer(), sizeof(Offer), DataType::uint8);
  return then(site_.carrier.async().send(bytes, call_->peer, call_->tag), &Meeting::await_answer);
}

Meeting::Wait Meeting::await_answer() {
  return then(site_.answers.async().recv(answer(), call_->peer, answer_tag_),
              &Meeting::follow_answer);
}

Meeting::Wait Meeting::receive_offer() {
  const Output bytes(&sent_, sizeof(Offer), DataType::uint8);
  return then(site_.carrier.async().recv(bytes, call_->peer, call_->tag), &Meeting::serve_sender);
}

Meeting::Wait Meeting::serve_sender() {
  request_.label.peer = sent_.rank;
  answer_tag_ = sent_.answer_tag;
  const Signature ours = request_.label.signature;
  if (sent_.signature.count() != ours.count() || sent_.signature.type() != ours.type()) {
    throw Fault{site_.board.error(
        request_.label, ErrorCode::mismatch,
        fmt::format("{} sent {}, but {} expects {}. A receive must have the sender's type and "
                    "count.",
                    site_.board.name_of(request_.label.peer), sent_.signature.arguments(),
                    site_.board.name_of(site_.rank), ours.arguments()))};
  }
  if (call_->source != nullptr) *call_->source = request_.label.peer;
  const Flow flow{{{1, 0}}, {{0, 0}}};
  const std::array<Extent, 2> extents{{{0, request_.buffers[role::out].bytes}, {}}};
  const Lender sender{&sent_, extents};
  if (!execute(site_, request_, {&flow, 1}, {&sender, 1})) answer_ = Answer::through_host;
  return then(site_.answers.async().send(answer(), request_.label.peer, answer_tag_),
              &Meeting::follow_answer);
}

Meeting::Wait Meeting::follow_answer() {
  settle_loan();
  return answer_ == Answer::launched ? finish() : download();
}

Meeting::Wait Meeting::download() {
  for (int each = 0; each < role::count; ++each) {
    on_host_[each] =
        site_.pools->stage(request_.stream, request_.buffers[each].bytes, Residence::pinned_host);
  }
  copy_inputs(site_.device, request_, on_host_);
  copied_ = site_.pools->record(request_.stream);
  next_ = &Meeting::run_on_host;
  return Awaited{{}, copied_};
}

Meeting::Wait Meeting::run_on_host() {
  if (const std::exception_ptr error = site_.error()) {
    on_host_ = {};
    error_ = error;
    return std::nullopt;
  }
  // The event has passed, unless a fault has ended the work, which this then reports.
  site_.device.synchronize(copied_.get());
  Call call = *call_;
  if (!is_collective()) call.peer = request_.label.peer;
  call.in.data = on_host_[role::in].get();
  call.out.data = on_host_[role::out].get();
  Fusion fusion = request_.fusion.value_or(Fusion());
  for_each_buffer(fusion, [&](role::Role role, const char* /*name*/, auto& buffer) {
    buffer.data = on_host_[role].get();
  });
  call.fusion = request_.fusion ? &fusion : nullptr;
  if (is_collective() || site_.spans_hosts) {
    return then(site_.carrier.async().run(call), &Meeting::upload);
  }
  // The offer has already matched this transfer with its other end.
  call.tag = answer_tag_ + 1;
  call.source = nullptr;
  return then(site_.answers.async().run(call), &Meeting::upload);
}

Meeting::Wait Meeting::upload() {
  copy_outputs(site_.device, request_, on_host_);
  return finish();
}

Meeting::Wait Meeting::finish() {
  on_host_ = {};
  if (is_collective()) site_.board.finish(request_.label.number);
  return std::nullopt;
}

void Meeting::settle_loan() {
  if (const std::unique_ptr<Loan> loan = std::move(loan_)) loan->settle();
}

// Of the current exception.
Error Meeting::diagnose() {
  Board& board = site_.board;
  const Label& label = request_.label;
  const auto own = [&](ErrorCode code, const char* what) {
    return board.error(label, code, fmt::format("{} failed: {}", board.name_of(site_.rank), what));
  };
  try {
    throw;
  } catch (const Fault& fault) {
    return fault.error;
  } catch (const Withdrawn&) {
    return board.explain(label, own(ErrorCode::aborted, "a peer took back its buffers."));
  } catch (const UnequalParts& parts) {
    const DataType type = label.signature.type();
    return board.error(
        label, ErrorCode::mismatch,
        fmt::format("{0} sends {1} x {2} to {3}, which expects {4} x {2}. The two ends of each "
                    "part must give the same count.",
                    board.name_of(parts.sender), parts.sent_bytes / size_of(type), to_string(type),
                    board.name_of(parts.receiver), parts.expected_bytes / size_of(type)));
  } catch (const Error& error) {
    return own(error.code(), error.what());
  } catch (const std::exception&) {
    return own(ErrorCode::system, "it ran out of memory.");
  }
}

void Meeting::fail(const Error& error) {
  error_ = site_.fail(error);
  try {
    settle_loan();
  } catch (const Error& second) {
    site_.fail(second);
  }
  on_host_ = {};
}

}  // namespace shoal::detail::gpu
