// The part of `Group` that keeps a place in the order of collectives, for a call that a stream or a
// callback will make later.
#include "engine/progress/progress_guard.hpp"
#include "engine/progress/reservation.hpp"

namespace shoal::detail {

// Returns `place`, unless `cause` is queued behind it: a placeholder there would keep `cause` from
// starting. Then returns the first position past `cause`, its batch and its placeholders.
Request* Group::place_after(const Request& cause, Request& place) {
  for (const Request* each = &place; each != nullptr; each = RequestList::before(*each)) {
    if (each == &cause) return &place;
  }
  Request* next = &place;
  while (next != nullptr && next != &cause) next = RequestList::after(*next);
  if (next == nullptr) return &place;
  do {
    next = RequestList::after(*next);
  } while (next != nullptr && (next->call == nullptr || next->task == cause.task));
  return next;
}

void Group::hold(Request& request, const Request* cause) {
  const InLibrary in_library;
  lock_.take();
  if (!error_) {
    request.is_held = true;
    Request* const place = Reservation::place_in(*this);
    collectives_.push(request, place && cause ? place_after(*cause, *place) : place);
    if (request.call == nullptr) ++placeholders_;
  }
  lock_.release();
}

// Starts no call itself, or each callback of a long queue would run inside the one before.
void Group::release(Request& placeholder) {
  ProgressGuard guard(*this);
  if (!placeholder.is_held) return;
  remove_placeholder(placeholder);
  guard.submitted = guard.caller_returns = true;
}

void Group::remove_placeholder(Request& placeholder) {
  collectives_.remove(placeholder).is_held = false;
  --placeholders_;
}

}  // namespace shoal::detail
