#include "engine/diagnose/report.hpp"

#include <fmt/core.h>

#include "shoal/call.hpp"

namespace shoal::detail {
namespace {

std::string describe_call(const ControlBlock& block, std::uint64_t number) {
  const auto signature = block.call_log.call(number);
  if (!signature) return fmt::format("call #{}", number);
  return with_arguments(collective_title(*signature, number), *signature);
}

std::string describe_transfer(const PointToPointRecord& note, int peer) {
  const Signature signature = note.signature.load();
  return with_arguments(transfer_title(signature, peer), signature);
}

}  // namespace

std::string with_arguments(const std::string& title, Signature signature) {
  const std::string arguments = signature.arguments();
  return arguments.empty() ? title : title + " of " + arguments;
}

std::string collective_title(Signature signature, std::uint64_t number) {
  return fmt::format("{} #{}", signature.name(), number);
}

std::string transfer_title(Signature signature, int peer) {
  if (peer == any_source) return "recv from any rank";
  return fmt::format("{} rank {}",
                     signature.collective() == Collective::send ? "send to" : "recv from", peer);
}

std::string describe_progress(const ControlBlock* block, Liveness liveness) {
  const char* fate = liveness == Liveness::died   ? "died"
                     : liveness == Liveness::left ? "left the job"
                                                  : nullptr;
  if (block == nullptr) return fate != nullptr ? fate : "has not created this communicator";
  if (fate == nullptr && block->retired) fate = "destroyed its communicator";
  if (fate == nullptr && block->failed()) fate = "failed";

  std::string text;
  const auto add = [&](const std::string& clause) { text += (text.empty() ? "" : "; ") + clause; };
  const std::uint64_t finished = block->call_log.finished();
  const std::uint64_t started = block->call_log.started();
  if (started > finished) {
    add(fmt::format("{} in {}", fate != nullptr ? fate : "is", describe_call(*block, started)));
    const int peer = block->waits_for;
    if (fate == nullptr && block->waits_in == started && peer != no_peer) {
      text += fmt::format(", waiting for rank {}", peer);
    }
  } else if (fate != nullptr) {
    add(fate);
  }
  if (const int peer = block->pending_transfer.peer; peer != no_peer && fate == nullptr) {
    add("is in " + describe_transfer(block->pending_transfer, peer));
    if (peer != any_source) text += fmt::format(", waiting for rank {}", peer);
  }
  if (text.empty()) add("is in no call");
  if (finished > 0) add("last finished " + describe_call(*block, finished));
  if (const int peer = block->last_transfer.peer; peer != no_peer) {
    add("last transfer was " + describe_transfer(block->last_transfer, peer));
  }
  return text;
}

}  // namespace shoal::detail
