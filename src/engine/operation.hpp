#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/patience.hpp"
#include "engine/plan.hpp"
#include "engine/shape.hpp"
#include "kernels/kernels.hpp"
#include "transport/shm/lane.hpp"

namespace shoal::detail {

// Thrown when a message belongs to another call than ours.
struct Disagreement {
  int peer;
  Signature theirs;
  Signature ours;
};

// Runs a group's collectives, one at a time: a plan, its buffers and a cursor. It can stop at any
// wait and go on later, on any thread. It keeps its memory, so a repeated call allocates nothing.
class Operation {
 public:
  Operation(Mailbox& mailbox, const Kernels& kernels);

  void start(const Call& call, const Shape& shape, const Plan& plan, Signature signature);
  // Whether the call has completed. Throws `Disagreement` or `Broken` rather than use wrong data.
  bool advance(Patience& patience);

  // Grows with every step taken.
  std::uint64_t steps_taken() const { return steps_taken_; }
  // Why `advance` last stopped.
  int waits_for() const { return waits_for_; }

 private:
  struct Extent {
    std::size_t offset;
    std::size_t bytes;
  };
  struct Buffer {
    std::byte* data;
    std::size_t stride;    // Between slices. 0 if it holds only one.
    const Extent* uneven;  // Replaces the stride.
  };
  using Move = Plan::Move;

  void lay_out_uneven(const Call& call, const Shape& shape);
  void lay_out_scratch();
  std::size_t slice_bytes(Place place, int slice) const;
  std::size_t chunk_bytes(Place place, int slice) const;
  std::byte* chunk(Place place, int slice) const;
  std::size_t message_bytes(const Move& move) const;
  Signature signature_of(const Move& move) const;
  bool send(const Move& move, std::size_t bytes, Patience& patience);
  bool write(const Move& move, std::size_t bytes, Patience& patience);
  void combine(const Move& move);
  bool stop_for(int peer);

  Lane lane_;
  const Kernels& kernels_;
  int rank_;
  int size_;

  const Plan* plan_ = nullptr;
  Signature signature_{};
  std::array<Buffer, 3> buffers_{};  // By `Place`.
  std::size_t bytes_ = 0;            // Of all slices.
  std::size_t longest_slice_ = 0;
  bool in_place_ = false;
  bool streams_ = false;

  std::size_t position_ = 0;  // Of this pass's chunk in each slice.
  const Move* move_ = nullptr;
  int waits_for_ = nobody;
  std::uint64_t steps_taken_ = 0;

  std::vector<const std::byte*> sources_;
  std::vector<Extent> extents_;
  std::vector<std::byte> scratch_;
};

}  // namespace shoal::detail
