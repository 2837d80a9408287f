// The host's part in one call: a few steps, with a call of the engine between each and the next.
// Rank 0 executes every collective, so that a GPU need not switch between processes, and only one
// process opens the others' memory. A transfer is executed by its receiver. In a group that spans
// hosts nothing is lent: every call is one call of the engine, on pinned copies.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "cuda/loan.hpp"
#include "shoal/handle.hpp"

namespace shoal::detail::gpu {

// What must end before a meeting's next step: a call of the engine, or else the copies to the host.
struct Awaited {
  Handle handle;
  SharedEvent copied{};
};

// For one thread at a time.
class Meeting {
 public:
  // Throws on a bad argument. If there is a `start`, the stream waits for it first.
  Meeting(Site& site, const Call& call, Stream stream, SharedEvent start);
  Meeting(const Meeting&) = delete;
  Meeting& operator=(const Meeting&) = delete;

  bool is_collective() const { return request_.label.peer == no_peer; }
  // Of a transfer: whether what it awaits may be the coming of its other end.
  bool may_be_unmatched() const;
  // Returns what must end before the next step, which is given its error. Returns nothing once the
  // call is enqueued, or has failed.
  std::optional<Awaited> step(const std::exception_ptr& outcome);
  const std::exception_ptr& error() const { return error_; }

 private:
  using Wait = std::optional<Awaited>;
  using Step = Wait (Meeting::*)();
  enum class Answer : std::uint8_t { launched, through_host };

  Wait then(Handle handle, Step next);
  Wait begin();
  Wait gather_offers();
  Wait lead();
  Wait send_offer();
  Wait await_answer();
  Wait receive_offer();
  Wait serve_sender();
  Wait follow_answer();
  Wait download();
  Wait run_on_host();
  Wait upload();
  Wait finish();

  Output answer() { return {&answer_, 1, DataType::uint8}; }
  void settle_loan();
  Error diagnose();
  void fail(const Error& error);

  Site& site_;
  OwnedCall call_;
  Request request_;
  SharedEvent start_;
  Step next_ = &Meeting::begin;
  std::exception_ptr error_;

  std::unique_ptr<Loan> loan_;
  std::vector<std::byte> message_;   // An offer and its extents.
  std::vector<std::byte> messages_;  // On rank 0, everybody's.
  Offer sent_{};                     // What a receiver has been sent.
  int answer_tag_ = 0;
  Answer answer_ = Answer::launched;
  Stages on_host_;
  SharedEvent copied_;
};

}  // namespace shoal::detail::gpu
