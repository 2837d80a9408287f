// The file in which one rank records its calls under SHOAL_TRACE, and which `shoal trace` reads.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shoal::trace_format {

// A file is a `Header`, a ring of `GroupRecord` and a ring of `CallRecord`, all little-endian.
// Times are in nanoseconds of the rank's monotonic clock. Ranks are numbered within the job.
inline constexpr std::string_view extension = ".shoaltrace";
inline constexpr std::array<char, 8> magic = {'S', 'H', 'O', 'A', 'L', 'T', 'R', 'C'};
inline constexpr std::uint32_t version = 1;
inline constexpr std::size_t group_slots = 1024;
inline constexpr std::size_t call_slots = 65536;

// A position in `Header::names`. Name 0 is empty.
using Name = std::uint8_t;

struct Header {
  // Every version begins with these two.
  std::array<char, 8> magic;
  std::uint32_t version;
  std::int32_t pid;
  std::uint64_t job;
  std::uint64_t clock;  // Ranks with the same one read the same clock.
  std::int32_t rank;
  std::int32_t ranks;
  std::int64_t started;
  std::int64_t started_since_1970;  // The same moment by the host's wall clock.
  std::int64_t left;                // 0 until the rank has left the job in good order.
  std::array<char, 64> host;
  std::array<char, 3968> names;  // A null follows each.
};

struct GroupRecord {
  std::uint64_t serial;  // Counts the records of a ring from 1. 0 marks a slot with no whole one.
  std::uint64_t id;
  std::uint64_t name_bytes;  // May exceed what `name` holds.
  std::array<char, 232> name;
};

struct CallRecord {
  // Among the calls of one exchange, no `sink` succeeds before every `source` has started.
  enum Flag : std::uint8_t { source = 1, sink = 2, transfer = 4, async = 8 };

  std::uint64_t serial;
  std::uint64_t group;
  // Counts the group's collectives, or one rank's messages to another, from 1. 0 if not yet known.
  std::uint64_t number;
  std::uint64_t bytes;
  std::int64_t start;
  std::int64_t end;
  std::int32_t peer;  // The root, destination or source, or else -1.
  std::int32_t tag;
  Name name;
  Name algorithm;
  Name type;
  Name op;
  Name quantization;
  Name outcome;  // 0 while the call is unfinished.
  std::uint8_t flags;
  std::uint8_t unused;
};
inline constexpr std::string_view success = "ok";  // The name of that outcome.

static_assert(sizeof(Header) == 4096 && sizeof(GroupRecord) == 256 && sizeof(CallRecord) == 64);

inline constexpr std::size_t groups_offset = sizeof(Header);
inline constexpr std::size_t calls_offset = groups_offset + group_slots * sizeof(GroupRecord);
inline constexpr std::size_t file_bytes = calls_offset + call_slots * sizeof(CallRecord);

}  // namespace shoal::trace_format
