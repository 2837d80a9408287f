#include "sharded/steps.hpp"

#include <cstring>
#include <memory>

#include "layout/pieces.hpp"
#include "sharded/buffers.hpp"

namespace shoal::layouts {
namespace {

using Transfer = Redistribution::Transfer;

// The boxes that a step sends, or those that it receives, as the one buffer of its collective.
class PackedBoxes {
 public:
  PackedBoxes(std::span<const Transfer> transfers, std::vector<Box> Transfer::*side, Extents shape,
              DataType type)
      : shape_(std::move(shape)), type_(type) {
    for (const Transfer& transfer : transfers) {
      const std::size_t before = total_;
      for (const Box& box : transfer.*side) add(box);
      counts_.push_back(total_ - before);
    }
    if (!start_) staging_.reset(new std::byte[total_ * size_of(type)]);
  }

  const std::vector<std::size_t>& counts() const { return counts_; }

  Input sent_from(Input tensor) const {
    if (start_)
      return {static_cast<const std::byte*>(tensor.data) + *start_ * size_of(type_), total_, type_};
    std::byte* end = staging_.get();
    for (const Box* box : boxes_) end = pack(tensor, shape_, *box, end);
    return {staging_.get(), total_, type_};
  }

  // Call `deliver` once the collective has filled the result.
  Output received_for(Output tensor) const {
    return {
        start_ ? static_cast<std::byte*>(tensor.data) + *start_ * size_of(type_) : staging_.get(),
        total_, type_};
  }

  void deliver(Output tensor) const {
    if (start_) return;
    const std::byte* next = staging_.get();
    for (const Box* box : boxes_) next = unpack(next, shape_, *box, tensor);
  }

 private:
  void add(const Box& box) {
    const std::optional<std::size_t> offset = dense_offset(shape_, box);
    if (boxes_.empty()) start_ = offset;
    if (start_ && offset != *start_ + total_) start_.reset();
    boxes_.push_back(&box);
    total_ += volume(box);
  }

  Extents shape_;
  DataType type_;
  std::vector<const Box*> boxes_;
  std::vector<std::size_t> counts_;
  std::size_t total_ = 0;
  // Set if the boxes are already contiguous in the tensor, so that nothing is staged.
  std::optional<std::size_t> start_ = 0;
  std::unique_ptr<std::byte[]> staging_;
};

}  // namespace

std::int64_t run_step(const Redistribution::Step& step, int rank, const Communicator& group,
                      Input in, Output out) {
  using enum Collective;
  const Reduce op = step.from.layout.partial_op();
  const std::int64_t peers = group.size() - 1;
  const auto width = static_cast<std::int64_t>(size_of(in.type));
  if (step.collective == all_reduce) {
    group.all_reduce(in, out, op);
    return width * 2 * peers * divide_up(static_cast<std::int64_t>(in.count), group.size());
  }
  const bool gathers = step.collective == all_gather || step.collective == all_gather_v;
  const bool reduces = step.collective && traits_of(*step.collective).reduces;
  const std::vector<Transfer> transfers = step.transfers(rank);
  const std::span all(transfers);
  const PackedBoxes outgoing(gathers ? all.first(1) : all, &Transfer::send,
                             step.from.local_shape(rank), in.type);
  const PackedBoxes incoming(reduces ? all.first(1) : all, &Transfer::receive,
                             step.to.local_shape(rank), in.type);
  if (step.fills) fill_identity(out, step.to.layout.partial_op());
  const Input sent = outgoing.sent_from(in);
  const Output received = incoming.received_for(out);
  if (!step.collective) {
    if (sent.count > 0) std::memcpy(received.data, sent.data, sent.count * width);
    incoming.deliver(out);
    return 0;
  }
  const CollectiveTraits& traits = traits_of(*step.collective);
  const auto parts = [&](BufferTraits buffer, const PackedBoxes& messages) {
    return traits.is_uneven && buffer.has_all_parts ? Parts(messages.counts()) : Parts();
  };
  group.run(Call{.collective = traits.value,
                 .in = sent,
                 .out = received,
                 .op = reduces ? op : Reduce::sum,
                 .in_parts = parts(traits.input, outgoing),
                 .out_parts = parts(traits.output, incoming)});
  incoming.deliver(out);
  return width *
         (reduces ? peers * received.count : received.count - incoming.counts()[group.rank()]);
}

}  // namespace shoal::layouts
