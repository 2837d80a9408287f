// `job_status`: maps another process's job through /proc, and describes each rank's control blocks.
#include "shoal/status.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <map>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "engine/diagnose/report.hpp"

namespace shoal {
namespace detail {
namespace {

namespace fs = std::filesystem;

// Opens each job's shared-memory file, by inode. The kernel allows that only for the same user.
std::map<std::uint64_t, Descriptor> job_files_of(int pid) {
  std::error_code error;
  fs::directory_iterator entry(fmt::format("/proc/{}/fd", pid), error);
  const auto fail_denied = [&] {
    fail(ErrorCode::invalid_argument,
         "cannot read process {}: it belongs to another user, or may not be inspected.", pid);
  };
  if (error == std::errc::permission_denied) fail_denied();
  if (error) fail(ErrorCode::invalid_argument, "there is no process {}.", pid);
  const std::string wanted = fmt::format("/memfd:{} (deleted)", Segment::file_name);
  std::map<std::uint64_t, Descriptor> by_inode;
  for (; entry != fs::directory_iterator(); entry.increment(error)) {
    const fs::path target = fs::read_symlink(entry->path(), error);
    if (error == std::errc::permission_denied) fail_denied();
    if (target != wanted) continue;
    Descriptor file(open(entry->path().c_str(), O_RDWR | O_CLOEXEC));
    if (!file && errno == EACCES) fail_denied();
    if (file) by_inode.emplace(inode_of(file), duplicate(file));
  }
  return by_inode;
}

// One group, gathered from its members' control blocks. Ranks free and reuse those while this reads
// them, so every field is checked before use.
struct GroupView {
  std::string name;
  std::vector<int> members;
  std::map<int, std::string> progress;  // By world rank.
  bool is_open = false;
  std::string failure;
};

void read_control_block(const Segment& segment, int rank, std::uint64_t offset,
                        std::map<std::uint64_t, GroupView>& groups) {
  Region& region = segment.region(rank);
  const ControlBlock& control_block = *reinterpret_cast<const ControlBlock*>(region.at(offset));
  const int size = control_block.size;
  if (size < 1 || size > segment.ranks() || !region.holds(offset, ControlBlock::bytes_for(size)))
    return;
  std::vector<int> members(size);
  for (int i = 0; i < size; ++i) {
    members[i] = control_block.members().data()[i].world_rank;
    if (members[i] < 0 || members[i] >= segment.ranks()) return;
  }
  const auto text_of = [](const auto& chars) {
    return std::string(chars.data(), strnlen(chars.data(), chars.size()));
  };
  GroupView& group = groups[control_block.id];
  group.name = text_of(control_block.name);
  group.members = std::move(members);
  const Liveness liveness = segment.liveness_of(rank);
  group.progress[rank] = describe_progress(&control_block, liveness);
  group.is_open |= liveness == Liveness::alive && !control_block.retired;
  if (control_block.failed() && group.failure.empty())
    group.failure = text_of(control_block.failure_text);
}

std::string describe_group(const Segment& segment, const GroupView& group) {
  std::string text = fmt::format("\"{}\", {} ranks\n", group.name, group.members.size());
  for (std::size_t rank = 0; rank < group.members.size(); ++rank) {
    const int member = group.members[rank];
    if (!segment.is_here(member)) {
      text += fmt::format("  rank {} is in another host.\n", rank);
      continue;
    }
    const auto known = group.progress.find(member);
    text += fmt::format(
        "  rank {} ({}process {}) {}.\n", rank,
        member == static_cast<int>(rank) ? "" : fmt::format("rank {} of the job, ", member),
        segment.record(member).pid,
        known != group.progress.end() ? known->second
                                      : describe_progress(nullptr, segment.liveness_of(member)));
  }
  if (!group.failure.empty()) text += fmt::format("  Error: {}\n", group.failure);
  return text;
}

std::string describe_job(const Segment& segment) {
  std::map<std::uint64_t, GroupView> groups;
  std::vector<int> absent;
  for (int rank = 0; rank < segment.ranks(); ++rank) {
    if (segment.liveness_of(rank) == Liveness::absent) absent.push_back(rank);
    Region& region = segment.region(rank);
    for (const std::uint64_t offset : segment.record(rank).directory.offsets(region)) {
      read_control_block(segment, rank, offset, groups);
    }
  }
  std::string text = fmt::format("A job of {} ranks.\n", segment.ranks());
  if (groups.empty() && !absent.empty())
    text += fmt::format("It is starting. Yet to join: {}.\n", ranges_of(absent));
  for (const auto& [id, group] : groups) {
    if (group.is_open) text += describe_group(segment, group);
  }
  return text;
}

}  // namespace
}  // namespace detail

std::string job_status(int pid) {
  std::string text;
  for (auto& [inode, file] : detail::job_files_of(pid)) {
    if (!text.empty()) text += '\n';
    text += detail::describe_job(detail::Segment(std::move(file)));
  }
  if (text.empty()) {
    detail::fail(ErrorCode::invalid_argument,
                 "process {} is in no Shoal job. Give the id of a rank, not of its launcher.", pid);
  }
  return text;
}

}  // namespace shoal
