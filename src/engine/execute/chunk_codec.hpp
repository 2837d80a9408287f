// A runner's arithmetic for the steps of a quantised all-reduce whose messages cross between hosts.
// It never waits, touches a channel or moves the cursor.
#pragma once

#include <sys/uio.h>

#include "call/signature.hpp"
#include "engine/execute/chunk_map.hpp"
#include "kernels/kernels.hpp"
#include "kernels/quantize.hpp"

namespace shoal::detail {

// Each of those steps has one slice. Its `Coding` says what to do with it.
class ChunkCodec {
 public:
  ChunkCodec(const Kernels& kernels, int ranks) : kernels_(kernels), ranks_(ranks) {}

  void start(Signature signature, const ChunkMap& chunks);

  // For a chunk with that many bytes of elements.
  std::size_t message_bytes(std::size_t bytes) const {
    return encoded_bytes(bytes / size_of(type_));
  }
  // A send's payload, which stays as it is until the next pass. Asking again costs nothing.
  iovec codes_for(const ChunkMap& chunks, const LoweredStep& send);
  // `payloads` has the peers' messages, by their positions among the step's sources.
  void write(const ChunkMap& chunks, const LoweredStep& step, const std::byte* const* payloads);

 private:
  std::size_t count_of(const ChunkMap& chunks, int slice) const;
  std::byte* codes_of(int slice) const { return codes_.data() + slice * slot_bytes_; }
  const std::byte* host_sum(BufferKind buffer, const std::byte* chunk, std::size_t first,
                            std::size_t count, std::byte* room) const;
  void reduce(const ChunkMap& chunks, const LoweredStep& step, const std::byte* const* payloads);
  void decode(const std::byte* codes, std::byte* elements, std::size_t count) const;

  const Kernels& kernels_;
  int ranks_;
  const QuantizeKernels* format_ = nullptr;
  DataType type_ = DataType::float32;
  Reduce op_ = Reduce::sum;
  Workspace<std::byte> codes_;  // One slot for each slice.
  std::size_t slot_bytes_ = 0;
  // The last send that was encoded, and its pass.
  const LoweredStep* encoded_step_ = nullptr;
  std::size_t encoded_position_ = 0;
};

}  // namespace shoal::detail
