#include "trace/perfetto.hpp"

namespace shoal::cli {
namespace {

// The numbers of fields and values in Perfetto's perfetto_trace.proto, by message.
namespace proto {
namespace trace {
constexpr int packet = 1;
}
namespace trace_packet {
constexpr int timestamp = 8, trusted_packet_sequence_id = 10, track_event = 11,
              track_descriptor = 60;
}
namespace track_descriptor {
constexpr int uuid = 1, name = 2, parent_uuid = 5, child_ordering = 11, sibling_order_rank = 12;
constexpr int explicit_ordering = 3;
}  // namespace track_descriptor
namespace track_event {
constexpr int debug_annotations = 4, type = 9, track_uuid = 11, name = 23;
constexpr int slice_begin = 1, slice_end = 2, instant = 3;
}  // namespace track_event
namespace debug_annotation {
constexpr int int_value = 4, string_value = 6, name = 10;
}
}  // namespace proto

}  // namespace

void ProtoMessage::add_varint(std::uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes_ += static_cast<char>(number | 0x80);
  bytes_ += static_cast<char>(number);
}

ProtoMessage& ProtoMessage::add(int field, std::uint64_t number) {
  add_varint(field << 3);
  add_varint(number);
  return *this;
}

ProtoMessage& ProtoMessage::add(int field, std::string_view text) {
  constexpr int length_delimited = 2;
  add_varint(field << 3 | length_delimited);
  add_varint(text.size());
  bytes_ += text;
  return *this;
}

TrackEvent::TrackEvent(std::string_view name) { message_.add(proto::track_event::name, name); }

TrackEvent& TrackEvent::with(std::string_view name, std::int64_t number) {
  namespace fields = proto::debug_annotation;
  message_.add(proto::track_event::debug_annotations,
               ProtoMessage().add(fields::name, name).add(fields::int_value, number).bytes());
  return *this;
}

TrackEvent& TrackEvent::with(std::string_view name, std::string_view text) {
  namespace fields = proto::debug_annotation;
  if (text.empty()) return *this;
  message_.add(proto::track_event::debug_annotations,
               ProtoMessage().add(fields::name, name).add(fields::string_value, text).bytes());
  return *this;
}

PerfettoWriter::Track PerfettoWriter::add_track(std::string_view name, Track parent) {
  namespace fields = proto::track_descriptor;
  const Track track = ++tracks_;
  ProtoMessage descriptor;
  descriptor.add(fields::uuid, track)
      .add(fields::name, name)
      .add(fields::child_ordering, fields::explicit_ordering)
      .add(fields::sibling_order_rank, track);
  if (parent != 0) descriptor.add(fields::parent_uuid, parent);
  write_packet(ProtoMessage().add(proto::trace_packet::track_descriptor, descriptor.bytes()));
  return track;
}

void PerfettoWriter::add_slice(Track track, const TrackEvent& event, std::int64_t start,
                               std::int64_t end) {
  write_event(track, event.message_, proto::track_event::slice_begin, start);
  write_event(track, {}, proto::track_event::slice_end, end);
}

void PerfettoWriter::add_instant(Track track, const TrackEvent& event, std::int64_t time) {
  write_event(track, event.message_, proto::track_event::instant, time);
}

void PerfettoWriter::write_event(Track track, ProtoMessage event, int type, std::int64_t time) {
  namespace fields = proto::trace_packet;
  event.add(proto::track_event::type, type).add(proto::track_event::track_uuid, track);
  // Perfetto takes a time of 0 for a missing one.
  const std::uint64_t timestamp = static_cast<std::uint64_t>(time) - origin_ + 1;
  write_packet(
      ProtoMessage().add(fields::timestamp, timestamp).add(fields::track_event, event.bytes()));
}

void PerfettoWriter::write_packet(ProtoMessage& packet) {
  packet.add(proto::trace_packet::trusted_packet_sequence_id, 1);
  out_ << ProtoMessage().add(proto::trace::packet, packet.bytes()).bytes();
}

}  // namespace shoal::cli
