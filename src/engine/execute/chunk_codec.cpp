#include "engine/execute/chunk_codec.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace shoal::detail {
namespace {

// Values that go through several kernels do so in runs that stay in the first-level cache.
constexpr std::size_t tile_values = 16 * block_values;

struct alignas(64) Tile {
  std::byte* bytes() { return reinterpret_cast<std::byte*>(values.data()); }
  std::array<float, tile_values> values;
};

template <class Visit>
void for_each_tile(std::size_t count, Visit visit) {
  for (std::size_t first = 0; first < count; first += tile_values) {
    visit(first, std::min(tile_values, count - first));
  }
}

}  // namespace

void ChunkCodec::start(Signature signature, const ChunkMap& chunks) {
  format_ = &best_quantize_kernels(signature.quantization());
  type_ = signature.type();
  op_ = signature.op();
  const std::size_t longest = std::min(chunks.slices().longest_slice(), chunks.plan().chunk);
  slot_bytes_ = whole_lines(message_bytes(longest));
  codes_.reserve(std::bit_ceil(slot_bytes_ * chunks.plan().slices));
  encoded_step_ = nullptr;
}

std::size_t ChunkCodec::count_of(const ChunkMap& chunks, int slice) const {
  return chunks.pass().length(chunks.slices().bytes_of(BufferKind::input, slice)) / size_of(type_);
}

// Part of this host's sum as a partial result, which is float32, and scaled down for an average. A
// host of several ranks has that in the scratch. A lone rank's input may have to be put into
// `room`.
const std::byte* ChunkCodec::host_sum(BufferKind buffer, const std::byte* chunk, std::size_t first,
                                      std::size_t count, std::byte* room) const {
  const PartialKernel open =
      kernels_.reduce_partials[static_cast<int>(type_)][static_cast<int>(op_)];
  if (buffer == BufferKind::scratch || open == nullptr) return chunk + first * sizeof(float);
  const std::byte* const elements = chunk + first * size_of(type_);
  open({&elements, nullptr, 1, room, count * size_of(type_), ranks_, /*completes=*/false});
  return room;
}

iovec ChunkCodec::codes_for(const ChunkMap& chunks, const LoweredStep& send) {
  const int slice = send.slices.first;
  const std::size_t count = count_of(chunks, slice);
  const bool is_encoded = send.coding == Coding::forward ||
                          (encoded_step_ == &send && encoded_position_ == chunks.pass().position);
  if (!is_encoded && count != 0) {
    const std::byte* const chunk = chunks.chunk<false>(send.buffer, slice);
    Tile tile;
    for_each_tile(count, [&](std::size_t first, std::size_t length) {
      format_->encode(host_sum(send.buffer, chunk, first, length, tile.bytes()),
                      codes_of(slice) + encoded_bytes(first), length);
    });
    encoded_step_ = &send;
    encoded_position_ = chunks.pass().position;
  }
  return {codes_of(slice), encoded_bytes(count)};
}

void ChunkCodec::write(const ChunkMap& chunks, const LoweredStep& step,
                       const std::byte* const* payloads) {
  const int slice = step.slices.first;
  const std::size_t count = count_of(chunks, slice);
  if (count == 0) return;
  if (step.coding == Coding::reduce) return reduce(chunks, step, payloads);
  decode(payloads[0], chunks.chunk<false>(step.buffer, slice), count);
}

// This rank's output comes from the result's codes too, so that it has the bits of all the others.
void ChunkCodec::reduce(const ChunkMap& chunks, const LoweredStep& step,
                        const std::byte* const* payloads) {
  const int slice = step.slices.first;
  const BufferKind own = step.locals.front().buffer;
  const std::byte* const chunk = chunks.chunk<false>(own, slice);
  std::byte* const out = chunks.chunk<false>(step.buffer, slice);
  const PartialKernel average =
      kernels_.reduce_partials[static_cast<int>(DataType::float32)][static_cast<int>(Reduce::avg)];
  constexpr std::uint8_t is_partial = 1;
  Tile tile;
  std::byte* const sums = tile.bytes();
  for_each_tile(count_of(chunks, slice), [&](std::size_t first, std::size_t length) {
    const std::size_t bytes = length * sizeof(float);
    const std::size_t offset = encoded_bytes(first);
    const std::byte* const from = host_sum(own, chunk, first, length, sums);
    if (from != sums) std::memcpy(sums, from, bytes);
    for (const int position : step.peer_positions) {
      format_->accumulate(payloads[position] + offset, sums, length);
    }
    if (op_ == Reduce::avg)
      average({&sums, &is_partial, 1, sums, bytes, ranks_, /*completes=*/true});
    format_->encode(sums, codes_of(slice) + offset, length);
    decode(codes_of(slice) + offset, out + first * size_of(type_), length);
  });
}

void ChunkCodec::decode(const std::byte* codes, std::byte* elements, std::size_t count) const {
  if (type_ == DataType::float32) return format_->decode(codes, elements, count);
  const RowKernels& rows = kernels_.rows[static_cast<int>(type_)];
  Tile tile;
  for_each_tile(count, [&](std::size_t first, std::size_t length) {
    format_->decode(codes + encoded_bytes(first), tile.bytes(), length);
    rows.narrow(tile.values.data(), elements + first * size_of(type_), length);
  });
}

}  // namespace shoal::detail
