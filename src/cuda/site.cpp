#include "cuda/site.hpp"

#include <algorithm>
#include <numeric>

#include "base/fail.hpp"
#include "base/hash.hpp"

namespace shoal::detail::gpu {
namespace {

bool has_remote_member(const Communicator& host) {
  const Segment& segment = CommImpl::of(host)->context.allocator.segment();
  const std::vector<int>& ranks = host.world_ranks();
  return !std::all_of(ranks.begin(), ranks.end(), [&](int rank) { return segment.is_here(rank); });
}

Communicator private_group(const Communicator& host, std::string_view purpose, bool spans_hosts) {
  if (!spans_hosts && host.size() > max_members) {
    fail(ErrorCode::unsupported,
         "\"{}\" has {} ranks, but a GPU communicator in one host has at most {}.", host.name(),
         host.size(), max_members);
  }
  std::vector<int> everyone(host.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  // In one host mesh, so that calls staged through its memory get the same bits as the others.
  return host.subgroup(everyone, {.name = host.name(),
                                  .id = Hash().add(purpose).value(),
                                  .algorithm = spans_hosts ? "" : "mesh"});
}

std::size_t offset_in_sheet(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % Board::sheet_bytes();
}

std::byte* sheet_of(void* address) {
  return static_cast<std::byte*>(address) - offset_in_sheet(address);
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
      shared_board(std::make_shared<Board>(*CommImpl::of(carrier), spans_hosts)),
      board(*shared_board) {}

std::span<const Flow> Site::flows(Signature signature) {
  const std::lock_guard lock(mutex_);
  std::vector<Flow>& flows = flows_[{signature.collective(), signature.root()}];
  if (flows.empty()) flows = fuse(signature.collective(), size, signature.root());
  return flows;
}

bool Site::pin(Ticket ticket) {
  std::byte* sheet = sheet_of(&board.slot(ticket));
  const std::lock_guard lock(mutex_);
  if (sheets_.contains(sheet)) return true;
  std::byte* pinned = device.supports_flags() ? device.pin(sheet, Board::sheet_bytes()) : nullptr;
  if (pinned == nullptr) {
    pools->warn_of_host_path(
        "CUDA streams cannot signal to other processes here, for want of cuMemHostRegister or "
        "stream memory operations");
    return false;
  }
  sheets_[sheet] = {pinned};
  return true;
}

Flag Site::flag(std::atomic<std::uint32_t>& word, std::uint32_t turn) {
  const std::lock_guard lock(mutex_);
  return {sheets_.at(sheet_of(&word)).pinned + offset_in_sheet(&word), turn};
}

std::byte* Site::device_copy(std::atomic<std::uint32_t>& word) {
  const std::lock_guard lock(mutex_);
  std::byte*& copy = sheets_.at(sheet_of(&word)).device_copy;
  if (copy == nullptr) copy = device.allocate(Board::sheet_bytes(), Residence::device);
  return copy + offset_in_sheet(&word);
}

std::exception_ptr Site::fail(const Error& error) {
  board.fail(error);
  if (device.is_broken()) board.give_up();
  if (spans_hosts && error.code() != ErrorCode::aborted) {
    // Other hosts cannot see the board.
    CommImpl::of(carrier)->group->abort(fmt::format(", after this error: {}", error.what()));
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

void Site::note_calls(Stream stream) noexcept {
  try {
    SharedEvent end = pools->record(stream);
    const std::lock_guard lock(mutex_);
    if (!last_calls_.insert_or_assign(stream, std::move(end)).second) return;
    // A program may make a stream for each call.
    std::erase_if(last_calls_, [&](const auto& each) {
      return each.first != stream && is_over(device, each.second.get());
    });
  } catch (const Error&) {
    // A fault has ended all work on the device.
  }
}

void Site::await_streams() noexcept {
  try {
    for (const auto& [stream, end] : std::exchange(last_calls_, {})) device.synchronize(end.get());
  } catch (const Error&) {
    // A fault has ended all work on the device.
  }
}

void Site::close() {
  board.give_up();
  pools->ipc().leave(board);
  for (const auto& [address, sheet] : sheets_) {
    device.unpin(address);
    if (sheet.device_copy != nullptr) device.free(sheet.device_copy, Residence::device);
  }
}

}  // namespace shoal::detail::gpu
