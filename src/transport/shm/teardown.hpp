// A rank's notice to the whole job that it has stopped making its usual calls. Peers that wait for
// it in any group read the notice, and so need not wait out their timeout.
#pragma once

#include <atomic>
#include <cstdint>

namespace shoal::detail {

struct Teardown {
  enum class Kind : std::uint32_t {
    none,
    shrinking,    // It is blocked until the members of `group` shrink too.
    finalizing,   // It is blocked until they have made its collective number `count`.
    interrupted,  // Its wait in `group` was interrupted. `count` tells that from earlier times.
  };

  std::uint64_t group = 0;
  std::uint64_t count = 0;
  Kind kind = Kind::none;
  // Grows while the rank drives its calls. Two steps show that it has tried to move each of them.
  std::uint32_t inspections = 0;
};

// In shared memory, where it starts as zeros. Its rank writes it from one thread at a time.
class SharedTeardown {
 public:
  void store(const Teardown& notice) {
    ++version_;
    group_ = notice.group;
    count_ = notice.count;
    kind_ = notice.kind;
    ++version_;
  }
  // No notice if the rank is writing one, since it may have died in the middle.
  Teardown load() const {
    const std::uint32_t version = version_;
    const Teardown notice{group_, count_, kind_, inspections_};
    return version % 2 == 0 && version == version_ ? notice : Teardown{};
  }
  // Any thread may call it.
  void count_inspection() { ++inspections_; }

 private:
  std::atomic<std::uint64_t> group_;
  std::atomic<std::uint64_t> count_;
  std::atomic<Teardown::Kind> kind_;
  std::atomic<std::uint32_t> inspections_;
  std::atomic<std::uint32_t> version_;
};

}  // namespace shoal::detail
