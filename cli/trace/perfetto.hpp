// Writes tracks and their events in Perfetto's own format, a protocol buffer.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>

namespace shoal::cli {

// A protocol buffer's message, as it is encoded.
class ProtoMessage {
 public:
  ProtoMessage& add(int field, std::uint64_t number);
  ProtoMessage& add(int field, std::string_view text);
  const std::string& bytes() const { return bytes_; }

 private:
  void add_varint(std::uint64_t number);

  std::string bytes_;
};

// A name, and the arguments that Perfetto shows when the event is selected. All text is UTF-8.
class TrackEvent {
 public:
  explicit TrackEvent(std::string_view name);
  TrackEvent& with(std::string_view name, std::int64_t number);
  // Empty text is left out.
  TrackEvent& with(std::string_view name, std::string_view text);

 private:
  friend class PerfettoWriter;
  ProtoMessage message_;
};

class PerfettoWriter {
 public:
  using Track = std::uint64_t;

  // Times are in nanoseconds, and `origin` is the earliest.
  PerfettoWriter(std::ostream& out, std::int64_t origin) : out_(out), origin_(origin) {}

  // Tracks are shown in the order of these calls.
  Track add_track(std::string_view name, Track parent = 0);
  // A track's slices must come in order, and may not overlap.
  void add_slice(Track track, const TrackEvent& event, std::int64_t start, std::int64_t end);
  void add_instant(Track track, const TrackEvent& event, std::int64_t time);

 private:
  void write_event(Track track, ProtoMessage event, int type, std::int64_t time);
  void write_packet(ProtoMessage& packet);

  std::ostream& out_;
  std::int64_t origin_;
  Track tracks_ = 0;
};

}  // namespace shoal::cli
