// The engine's record of one call, and the intrusive lists that queue such records.
#pragma once

#include <cstddef>
#include <cstdint>

#include "call/checked_call.hpp"
#include "support/trace_format.hpp"

namespace shoal::detail {

class CallTracer;
class Task;

// A `Call` is the user's arguments, and a request is how far that call has come. Its `Task` is what
// the caller waits for. The group's lock guards a request from its submission to its end.
struct Request {
  // Where a send or a receive stands.
  enum class State : std::uint8_t {
    none,     // Not yet submitted, ended, or a collective.
    queued,   // A send of which the receiver knows nothing, or a receive with no message yet.
    partial,  // A send that has posted some fragments of an eager message.
    offered,  // A send that has posted only its header.
    matched,  // A receive that has matched an offer, but not yet accepted it.
    moving,   // It needs no further call of the peer's, and cannot be cancelled.
  };
  struct Links {
    Request* previous = nullptr;
    Request* next = nullptr;
  };

  const Call* call;  // Null in a `Reservation`'s placeholder, and in the wait of `finalize`.
  CheckedCall checked{};
  Task* task = nullptr;
  Links in_queue{};
  bool is_held = false;          // It has its place among the collectives, but may not start yet.
  CallTracer* tracer = nullptr;  // Null unless calls are traced or logged.
  trace_format::CallRecord* record = nullptr;  // In the trace file, if it is there.

  // The rest is for sends and receives.
  Links in_open{};
  State state = State::none;
  bool is_posted = false;   // Every fragment of the send has been posted.
  int peer = 0;             // `any_source` until such a receive has its message.
  std::uint64_t order = 0;  // Of a receive, among all the group's.
  std::size_t moved = 0;    // Bytes.
  // Of the message, among those from its sender to its receiver. A traced collective keeps its own
  // number here, once it has begun.
  std::uint64_t number = 0;
};

// First in, first out. Every operation takes constant time, and none allocates.
template <Request::Links Request::*links>
class LinkedRequests {
 public:
  LinkedRequests() = default;
  LinkedRequests(const LinkedRequests&) = delete;
  LinkedRequests& operator=(const LinkedRequests&) = delete;

  bool empty() const { return first_ == nullptr; }
  std::size_t size() const { return size_; }
  Request* front() const { return first_; }
  static Request* before(const Request& request) { return (request.*links).previous; }
  static Request* after(const Request& request) { return (request.*links).next; }

  // Inserts just before `next`, or else at the end.
  void push(Request& request, Request* next = nullptr) {
    Request*& link = next != nullptr ? (next->*links).previous : last_;
    request.*links = {link, next};
    (link != nullptr ? (link->*links).next : first_) = &request;
    link = &request;
    ++size_;
  }
  Request& remove(Request& request) {
    const auto [previous, next] = request.*links;
    (previous != nullptr ? (previous->*links).next : first_) = next;
    (next != nullptr ? (next->*links).previous : last_) = previous;
    --size_;
    return request;
  }
  Request& pop() { return remove(*first_); }

 private:
  Request* first_ = nullptr;
  Request* last_ = nullptr;
  std::size_t size_ = 0;
};

using RequestList = LinkedRequests<&Request::in_queue>;

}  // namespace shoal::detail
