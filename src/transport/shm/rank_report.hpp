// What `shoal status` knows of a rank: a copy of its control blocks, which any process on its host
// can make without the rank's help, and send to another host.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/shm/control_block.hpp"

namespace shoal::detail {

// One rank in one group. Peers are numbered as in the group.
struct MemberReport {
  struct Progress {
    std::uint64_t id;
    std::uint64_t started;
    std::uint64_t finished;
    std::uint64_t transfers;
    std::uint64_t bytes;
    std::uint64_t stall_us;
    Signature current;  // These two may be `CallLog::unknown_call`.
    Signature last;
    Signature open_transfer;
    Signature last_transfer;
    int open_transfer_peer;
    int last_transfer_peer;
    int waits_for;  // In the current collective.
    std::uint8_t awaits_transfer;
    std::uint8_t has_blocked_thread;
    std::uint8_t retired;
    std::uint8_t failed;
  };

  bool is_working() const { return progress.retired == 0 && progress.failed == 0; }
  bool in_collective() const { return progress.started > progress.finished; }

  Progress progress{};
  std::string name;
  std::string failure;
  std::vector<int> members;              // Ranks of the job.
  std::vector<std::uint64_t> waited_ns;  // For each member.
  std::vector<CallWait> waits;           // Of the calls up to `finished`, the oldest first.
};

struct RankReport {
  bool is_present() const { return state == RankState::running || state == RankState::stopped; }
  // Null if it has not created the group.
  const MemberReport* find(std::uint64_t group) const;

  int rank = 0;
  RankState state = RankState::silent;
  int pid = 0;  // 0 if nothing is known but the state.
  std::string host_name{};
  std::vector<MemberReport> groups{};
};

// The ranks that share this segment. With a `group`, it leaves out their other groups.
std::vector<RankReport> report_local_ranks(const Segment& segment,
                                           std::optional<std::uint64_t> group = {});

std::string encode_reports(const std::vector<RankReport>& reports);
// Empty if the bytes are damaged. The job has `ranks` ranks.
std::vector<RankReport> decode_reports(std::string_view bytes, int ranks);

}  // namespace shoal::detail
