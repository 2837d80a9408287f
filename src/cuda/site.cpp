#include "cuda/site.hpp"

#include <algorithm>
#include <numeric>

#include "base/fail.hpp"
#include "base/hash.hpp"

namespace shoal::detail::gpu {
namespace {

bool has_remote_member(const Communicator& host) {
  const Segment& segment = Membership::of(host)->context.station.segment();
  const std::vector<int>& ranks = host.world_ranks();
  return !std::all_of(ranks.begin(), ranks.end(), [&](int rank) { return segment.is_here(rank); });
}

Communicator private_group(const Communicator& host, std::string_view purpose, bool spans_hosts) {
  if (!spans_hosts && host.size() > most_members) {
    fail(ErrorCode::unsupported,
         "\"{}\" has {} ranks, but a GPU communicator in one host has at most {}.", host.name(),
         host.size(), most_members);
  }
  std::vector<int> everyone(host.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  // In one host mesh, so that calls staged through its memory get the same bits as the others.
  return host.subgroup(everyone, {.name = host.name(),
                                  .id = Hash().add(purpose).value(),
                                  .algorithm = spans_hosts ? "" : "mesh"});
}

}  // namespace

Site::Site(const Communicator& host, const std::shared_ptr<Device>& gpu,
           const cuda::Options& options)
    : spans_hosts(has_remote_member(host)),
      carrier(private_group(host, "cuda carrier", spans_hosts)),
      answers(private_group(host, "cuda answers", spans_hosts)),
      rank(host.rank()),
      size(host.size()),
      host_staging(options.host_staging),
      pools(Pools::of(gpu)),
      device(*gpu),
      uuid(gpu->uuid()),
      board(*Membership::of(carrier), spans_hosts),
      imports_(size) {}

std::span<const Flow> Site::flows(Signature signature) {
  const std::lock_guard lock(mutex_);
  std::vector<Flow>& flows = flows_[{signature.collective(), signature.root()}];
  if (flows.empty()) flows = fuse(signature.collective(), size, signature.root());
  return flows;
}

Imports& Site::imports(int peer, const Uuid& gpu) {
  const std::lock_guard lock(mutex_);
  if (!imports_[peer]) imports_[peer] = pools->imports(board.process_of(peer), gpu);
  return *imports_[peer];
}

Flag Site::flag(std::atomic<std::uint32_t>& word, std::uint32_t turn) {
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(&word) % Board::sheet_bytes();
  std::byte* sheet = reinterpret_cast<std::byte*>(&word) - offset;
  const std::lock_guard lock(mutex_);
  auto pinned = pinned_sheets_.find(sheet);
  if (pinned == pinned_sheets_.end()) {
    pinned = pinned_sheets_.emplace(sheet, device.pin(sheet, Board::sheet_bytes())).first;
  }
  return {pinned->second + offset, turn};
}

std::exception_ptr Site::fail(const Error& error) {
  board.fail(error);
  if (device.is_broken()) board.give_up();
  if (spans_hosts && error.code() != ErrorCode::aborted) {
    // Other hosts cannot see the board.
    Membership::of(carrier)->group->abort(fmt::format(", after this error: {}", error.what()));
  }
  return this->error();
}

std::exception_ptr Site::error() {
  std::exception_ptr error = board.error();
  if (error) {
    carrier.abort();
    answers.abort();
  }
  return error;
}

void Site::close() {
  for (const auto& [sheet, address] : pinned_sheets_) device.unpin(sheet);
  imports_.clear();
  board.close();
}

}  // namespace shoal::detail::gpu
