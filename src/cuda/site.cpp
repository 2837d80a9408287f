#include "cuda/site.hpp"

#include <numeric>

#include "base/fail.hpp"
#include "base/hash.hpp"

namespace shoal::detail::gpu {
namespace {

Communicator private_group(const Communicator& host, std::string_view purpose) {
  if (host.size() > most_members) {
    fail(ErrorCode::unsupported, "\"{}\" has {} ranks, but a GPU communicator has at most {}.",
         host.name(), host.size(), most_members);
  }
  std::vector<int> everyone(host.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  // Mesh, so that calls staged through the host get the same bits as the others.
  return host.subgroup(
      everyone, {.name = host.name(), .id = Hash().add(purpose).value(), .algorithm = "mesh"});
}

}  // namespace

Site::Site(const Communicator& host, const std::shared_ptr<Device>& gpu,
           const cuda::Options& options)
    : carrier(private_group(host, "cuda carrier")),
      answers(private_group(host, "cuda answers")),
      rank(host.rank()),
      size(host.size()),
      host_staging(options.host_staging),
      pools(Pools::of(gpu)),
      device(*gpu),
      uuid(gpu->uuid()),
      board(*Membership::of(carrier)),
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
