#include "engine/progress/reservation.hpp"

#include "engine/group.hpp"

namespace shoal::detail {

Reservation::Reservation(std::shared_ptr<Group> group, const Request& cause)
    : group_(std::move(group)) {
  group_->hold(placeholder_, &cause);
}

Reservation::~Reservation() { group_->release(placeholder_); }

Request* Reservation::place_in(const Group& group) {
  const bool applies =
      in_use_ != nullptr && in_use_->group_.get() == &group && in_use_->placeholder_.is_held;
  return applies ? &in_use_->placeholder_ : nullptr;
}

}  // namespace shoal::detail
