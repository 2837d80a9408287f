// Any call as data, with its buffers and a check of every byte in and around them.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "shoal/shoal.hpp"
#include "support/reference.hpp"

namespace shoal::test {

enum class Memory {
  heap,
  allocator,
  mixed,  // Either, by seed, rank and buffer.
};

// The same on every rank.
struct Case {
  // `send` stands for a batch in which every rank sends to the one `root` places ahead.
  Collective collective = Collective::all_reduce;
  // Of one rank's part. The uneven forms draw their counts up to this, and their gaps, by seed.
  std::size_t count = 100;
  DataType type = DataType::float32;
  Reduce op = Reduce::sum;
  int root = 0;
  bool in_place = false;
  Memory memory = Memory::heap;
  bool unaligned = false;
  Floats floats = Floats::any;
  std::uint64_t seed = 0;
};

inline constexpr std::array every_collective = {
    Collective::all_reduce,   Collective::reduce,           Collective::broadcast,
    Collective::all_gather,   Collective::reduce_scatter,   Collective::gather,
    Collective::scatter,      Collective::all_to_all,       Collective::barrier,
    Collective::all_gather_v, Collective::reduce_scatter_v, Collective::all_to_all_v,
    Collective::send};

// One rank's side of a case.
class Trial {
 public:
  Trial(const Case& what, const Communicator& group);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // `calls` is a communicator, its `async()` or a stream's `on()`.
  template <class Runner>
  auto start(const Runner& calls) const {
    return batch_.calls().empty() ? calls.run(call_) : calls.run(batch_);
  }

  // These throw unless the output is exact and all else unchanged; unless the guards are unchanged.
  void check() const;
  void check_guards() const;

 private:
  struct Buffer {
    std::unique_ptr<std::byte, void (*)(void*)> memory{nullptr, nullptr};
    std::size_t margin = 0;
    std::vector<std::byte> expected;
  };
  struct Layout {
    std::vector<std::size_t> counts;
    std::vector<std::size_t> offsets;
    std::size_t total = 0;
    bool divided = false;
    bool packed = true;
  };
  // Elements of a rank's input, or of the reduction, and where they belong in the output.
  struct Piece {
    int source;
    std::size_t from;
    std::size_t to;
    std::size_t count;
  };

  Layout layout_of(int rank, bool sending) const;
  Output make_buffer(Buffer& buffer, std::size_t count);
  std::vector<Piece> pieces() const;
  void make_call(Input in, Output out);
  void compare(const Buffer& buffer, std::size_t begin, std::size_t end) const;

  Case case_;
  int rank_;
  int size_;
  Layout sent_;
  Layout received_;
  std::array<Buffer, 2> buffers_;
  Call call_;
  Batch batch_;
};

// Makes the blocking call and checks it.
void run_case(const Communicator& group, const Case& what);

// Sizes in bytes on both sides of every change of protocol, and of a chunk, up to `most`.
std::vector<std::size_t> threshold_sizes(std::size_t most);

// Runs every collective at each size, in and out of place, with changing types, operators and
// roots. The memory, the alignment and the floats are those of `like`.
void sweep(const Communicator& group, const std::vector<std::size_t>& sizes, const Case& like = {});

// A short sweep through every protocol.
void check_works(const Communicator& group);

// Any valid case for `ranks`, mostly small.
Case random_case(std::uint64_t seed, int ranks);

}  // namespace shoal::test
