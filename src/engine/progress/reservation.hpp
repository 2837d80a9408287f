// Reserves a place in a group's queue for the collectives that a callback will start. They then
// come in the same order on every rank, however late the callback runs.
#pragma once

#include <memory>
#include <utility>

#include "engine/progress/request.hpp"

namespace shoal::detail {

class Group;

// The collectives that are submitted after it wait until it is destroyed.
class Reservation {
 public:
  Reservation(std::shared_ptr<Group> group, const Request& cause);
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation();

  // While it lives, collectives that this thread submits to the reservation's group take the
  // reserved place. With null, they go last.
  class Use {
   public:
    explicit Use(Reservation* reservation) : outer_(std::exchange(in_use_, reservation)) {}
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { in_use_ = outer_; }

   private:
    Reservation* outer_;
  };
  // The request that this thread's next collective goes before, or null for last. Needs the lock.
  static Request* place_in(const Group& group);

 private:
  static inline thread_local Reservation* in_use_ = nullptr;

  std::shared_ptr<Group> group_;
  Request placeholder_{nullptr};
};

}  // namespace shoal::detail
