#include "trace/rank_trace.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <sstream>

#include "errors.hpp"
#include "support/descriptor.hpp"
#include "support/printable.hpp"

namespace shoal::cli {
namespace {

// No sum or difference of a few such times overflows.
bool is_time(std::int64_t nanoseconds) {
  return nanoseconds >= 0 && nanoseconds < std::int64_t{1} << 62;
}

std::size_t read_at(const Descriptor& file, void* into, std::size_t bytes, std::size_t offset) {
  return checked(pread(file.get(), into, bytes, static_cast<off_t>(offset)), "read it");
}

// A running rank may be writing a record while it is read. One that reads the same twice is whole.
template <class Record>
std::vector<Record> read_ring(const Descriptor& file, std::size_t offset, std::size_t slots) {
  std::vector<Record> records;
  std::array<Record, 128> first;
  std::array<Record, 128> second;
  for (std::size_t done = 0; done < slots; done += first.size()) {
    const std::size_t at = offset + done * sizeof(Record);
    std::size_t bytes = read_at(file, first.data(), sizeof first, at);
    bytes = read_at(file, second.data(), bytes, at);
    for (std::size_t i = 0; i < bytes / sizeof(Record); ++i) {
      if (first[i].serial != 0 && std::memcmp(&first[i], &second[i], sizeof(Record)) == 0)
        records.push_back(first[i]);
    }
  }
  return records;
}

trace_format::Header read_trace_header(const Descriptor& file) {
  trace_format::Header header{};
  const std::size_t bytes = read_at(file, &header, sizeof header, 0);
  if (bytes >= sizeof header.magic && header.magic != trace_format::magic)
    refuse("it is not a trace of Shoal's.");
  if (header.version != trace_format::version && header.version != 0) {
    refuse("it has format {}, but this version of Shoal reads format {}.", header.version,
           trace_format::version);
  }
  if (bytes < sizeof header) refuse("it ends within its header.");
  if (header.rank < 0 || header.rank >= header.ranks || header.ranks > max_ranks ||
      !is_time(header.started) || !is_time(header.started_since_1970) || !is_time(header.left) ||
      (header.left != 0 && header.left < header.started)) {
    refuse("its header is damaged.");
  }
  return header;
}

bool is_locked(const Descriptor& file) {
  struct flock whole_file {};
  whole_file.l_type = F_RDLCK;
  return fcntl(file.get(), F_OFD_GETLK, &whole_file) == 0 && whole_file.l_type != F_UNLCK;
}

void read_texts(const Descriptor& file, RankTrace& trace) {
  const trace_format::Header& header = trace.header;
  trace.host = printable({header.host.data(), strnlen(header.host.data(), header.host.size())});
  std::istringstream names(std::string(header.names.data(), header.names.size()));
  for (std::string name; std::getline(names, name, '\0');) trace.names.push_back(printable(name));
  trace.names.resize(std::numeric_limits<trace_format::Name>::max() + 1);
  for (const auto& group : read_ring<trace_format::GroupRecord>(file, trace_format::groups_offset,
                                                                trace_format::group_slots)) {
    const std::string_view name(group.name.data(), group.name.size());
    trace.groups[group.id] =
        printable(name.substr(0, group.name_bytes)) + (group.name_bytes > name.size() ? "..." : "");
  }
}

void read_calls(const Descriptor& file, RankTrace& trace) {
  using trace_format::CallRecord;
  trace.calls = read_ring<CallRecord>(file, trace_format::calls_offset, trace_format::call_slots);
  for (CallRecord& call : trace.calls) {
    if (call.outcome == 0) call.end = call.start;
  }
  std::erase_if(trace.calls, [&](const CallRecord& call) {
    return call.start < trace.header.started || call.end < call.start || !is_time(call.end);
  });
  std::uint64_t made = trace.calls.size();
  for (const CallRecord& call : trace.calls) made = std::max(made, call.serial);
  trace.dropped = made - trace.calls.size();
  std::ranges::sort(trace.calls, {},
                    [](const CallRecord& call) { return std::pair(call.start, call.serial); });
}

}  // namespace

std::int64_t RankTrace::last_time() const {
  std::int64_t last = state == State::left ? header.left : header.started;
  for (const auto& call : calls) last = std::max(last, call.end);
  return last;
}

RankTrace read_rank_trace(const std::filesystem::path& path) {
  // Opening a named pipe would otherwise wait for a writer.
  const Descriptor file(checked(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), "open it"));
  // Before the header is read, or a rank that leaves just now would seem to have been killed.
  const bool is_running = is_locked(file);
  RankTrace trace{};
  trace.header = read_trace_header(file);
  if (trace.header.left == 0)
    trace.state = is_running ? RankTrace::State::running : RankTrace::State::killed;
  trace.is_truncated = lseek(file.get(), 0, SEEK_END) < off_t{trace_format::file_bytes};
  read_calls(file, trace);
  read_texts(file, trace);
  return trace;
}

std::string group_name(const JobTrace& job, std::uint64_t group) {
  for (const RankTrace& rank : job) {
    if (const auto found = rank.groups.find(group); found != rank.groups.end())
      return found->second;
  }
  return fmt::format("group {:x}", group);
}

}  // namespace shoal::cli
