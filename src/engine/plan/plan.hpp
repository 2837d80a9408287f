// A schedule lowered for execution: all that can be worked out before the buffers are known.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "schedule/schedule.hpp"

namespace shoal::detail {

// What a step of a quantised plan does, if its messages cross between hosts.
enum class Coding : std::uint8_t {
  none,
  encode,   // Sends the codes of this host's sum.
  reduce,   // Adds the other hosts' codes to that sum, encodes the result and writes it decoded.
  forward,  // Sends the codes of that result.
  decode,   // Writes another host's result.
};

// A schedule's `Step` says what moves. This adds how it may move: with which copies left out, and
// which stores past the cache. `verify_plans` in tests/schedule proves those flags.
struct LoweredStep {
  struct LocalSource {
    BufferKind buffer;
    int position;    // Among the sources of the write.
    int slice = -1;  // As in `StepOperand`.
  };

  bool sends;   // Otherwise it is a write: a receive, a local copy or a reduction.
  bool remote;  // It sends to one peer, which is on another host.
  bool reduces;
  bool completes;    // As in `Step`.
  bool is_sendrecv;  // It sends to one peer, and receives from that peer later in the round.
  bool is_final;     // It writes output that no later step reads.
  // Whether the peers may read this send's source directly: out of place, and in place.
  std::array<bool, 2> zero_copy;
  BufferKind buffer;  // What a send reads, or a write writes.
  int source_count;
  // For a write from one peer: our next send to that peer, if the write's loop may also copy that
  // send's payload (see `RecvSend`), or else -1. The send either `forwards_result`, or belongs to
  // the next pass and sends input.
  int paired_send = -1;
  bool forwards_result = false;  // This send alone reads what the reduction before it wrote.
  bool sends_partial = false;    // As in `StepOperand`.
  Coding coding = Coding::none;
  int round;
  Slices slices;
  std::vector<int> peers;
  std::vector<int> peer_positions;  // Each peer's position among the sources of a write.
  std::vector<LocalSource> locals;
  // Which sources are partial results. Empty unless it is a write that reads or writes one.
  std::vector<std::uint8_t> partial_sources;
};

// The destination of step `write`, which only copies a remote peer's message, may be posted just
// before step `before`. Nothing else uses that memory, or receives from that peer, in between.
struct PostedReceive {
  int before;
  int write;
};

// One rank's steps for one algorithm and root. Calls share it, and never change it.
struct Plan {
  // With a `partial_width` of 0, partial results have the same form as elements.
  Plan(const Schedule& schedule, RankInfo info, int algorithm, std::size_t chunk,
       int partial_width);

  int algorithm;  // Its position in `algorithms_for`.
  int slices;
  int width;          // The size of a partial result, as a multiple of an element's.
  std::size_t chunk;  // In bytes of elements. Widened, they fit the constructor's `chunk`.
  // A large call's chunks are this many times as long. It is the largest thread count of any rank
  // on this host, since all ranks must cut their data alike.
  int threads = 1;
  bool uses_scratch = false;
  bool is_plain;  // Each step has one slice, no partial result and no remote peer.
  bool spans_hosts;
  bool gathers;  // As in `Schedule`.
  bool quantizes = false;
  std::vector<LoweredStep> steps;
  std::vector<int> last_writes;  // For each slice of the output, the step that writes it last.
  // Out of place, and in place. Each is sorted by `before`.
  std::array<std::vector<PostedReceive>, 2> posts;
  // A second lane, which carries what lies beyond the fraction `share` of each slice.
  std::unique_ptr<Plan> second;
  double share = 1;
};

// For a plan of `quantized_all_reduce`, whose chunks are whole blocks of codes.
void quantize_remote_messages(Plan& plan, RankInfo info);

}  // namespace shoal::detail
