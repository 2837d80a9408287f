// A rank's notice to the whole job that it has stopped making its usual calls. Peers that wait for
// it in any group read the notice, and so need not wait out their timeout.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace shoal::detail {

struct Teardown {
  enum class Kind : std::uint32_t {
    none,
    // The rank is blocked until the members of `group` shrink too. `count` is the new group's id,
    // or 0 while that is unknown.
    shrinking,
    finalizing,   // The rank is blocked until they have made its collective number `count`.
    interrupted,  // The rank has made no call since `count` ms after the epoch.
    // No teardown: some member has yet to create `group`. See id_mismatch.hpp for the other fields.
    lacks_members,
  };
  static constexpr unsigned words = 16;

  bool is_teardown() const { return kind != Kind::none && kind != Kind::lacks_members; }

  // Marks a world rank that a shrink leaves out. In a job of over 1,024 ranks this exempts others
  // too, which then learn of the shrink only from their peers' errors.
  void exempt(unsigned rank) { exempted.at(rank / 64 % words) |= std::uint64_t{1} << rank % 64; }
  bool is_exempt(unsigned rank) const {
    return (exempted.at(rank / 64 % words) >> rank % 64 & 1) != 0;
  }

  std::uint64_t group = 0;
  std::uint64_t count = 0;
  Kind kind = Kind::none;
  // Grows while the rank makes progress. A rise of two shows that it has tried each pending call.
  std::uint32_t inspections = 0;
  std::array<std::uint64_t, words> exempted{};
};

// A notice in shared memory, under a sequence lock. It starts as zeros, and has one writer.
class SharedTeardown {
 public:
  void store(const Teardown& notice) {
    ++version_;
    group_ = notice.group;
    count_ = notice.count;
    kind_ = notice.kind;
    std::copy(notice.exempted.begin(), notice.exempted.end(), exempted_.begin());
    ++version_;
  }
  // Returns no notice during a write and does not retry, since the writer may have died.
  Teardown load() const {
    const std::uint32_t version = version_;
    Teardown notice{group_, count_, kind_, inspections_};
    std::copy(exempted_.begin(), exempted_.end(), notice.exempted.begin());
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
  std::array<std::atomic<std::uint64_t>, Teardown::words> exempted_;
};

}  // namespace shoal::detail
