// A runner's only contact with a fused operator: it asks for each pass's input, and hands over each
// finished chunk of output. It touches no data itself.
#pragma once

#include "engine/execute/chunk_map.hpp"
#include "fused/fused_op.hpp"

namespace shoal::detail {

struct FusedDelivery {
  FusedOp* op = nullptr;  // Null unless the call is fused.
  bool takes_output = false;
  bool computes = false;  // Between the steps, so the next pass's input may not exist yet.

  // Asks about every slice, so that the operator learns all that this pass needs.
  bool has_input(const ChunkMap& chunks) const {
    bool all = true;
    for (int slice = 0; slice < chunks.plan().slices; ++slice) {
      const auto length = chunks.pass().length(chunks.slices().bytes_of(BufferKind::input, slice));
      if (length != 0) all &= op->has_input(offset_of(chunks, BufferKind::input, slice), length);
    }
    return all;
  }
  // The chunk is finished, and lies at `from`. The operator copies it to the output if need be.
  void deliver(const ChunkMap& chunks, int slice, const std::byte* from, std::size_t length,
               RecvSend recv_send) const {
    std::byte* const to = chunks.chunk<false>(BufferKind::output, slice);
    op->deliver({offset_of(chunks, BufferKind::output, slice), from, length,
                 from == to || chunks.output_in_scratch() ? nullptr : to, recv_send});
  }
  static std::size_t offset_of(const ChunkMap& chunks, BufferKind buffer, int slice) {
    return chunks.slices().offset_of(buffer, slice) + chunks.pass().position;
  }
};

}  // namespace shoal::detail
