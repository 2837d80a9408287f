#include "engine/report.hpp"

#include <fmt/core.h>

#include "shoal/call.hpp"

namespace shoal::detail {
namespace {

std::string with_arguments(const std::string& title, Signature signature) {
  const std::string arguments = signature.arguments();
  return arguments.empty() ? title : title + " of " + arguments;
}

std::string describe_call(const Post& post, std::uint64_t number) {
  const auto signature = post.history.call(number);
  if (!signature) return fmt::format("call #{}", number);
  return with_arguments(collective_title(*signature, number), *signature);
}

std::string describe_transfer(const TransferNote& note, int peer) {
  const Signature signature = note.signature.load();
  return with_arguments(transfer_title(signature, peer), signature);
}

}  // namespace

std::string collective_title(Signature signature, std::uint64_t number) {
  return fmt::format("{} #{}", to_string(signature.collective()), number);
}

std::string transfer_title(Signature signature, int peer) {
  if (peer == any_source) return "recv from any rank";
  return fmt::format("{} rank {}",
                     signature.collective() == Collective::send ? "send to" : "recv from", peer);
}

std::string describe_progress(const Post* post, Life life) {
  const char* fate = life == Life::died ? "died" : life == Life::left ? "left the job" : nullptr;
  if (post == nullptr) return fate != nullptr ? fate : "has not created this communicator";
  if (fate == nullptr && post->retired) fate = "destroyed its communicator";
  if (fate == nullptr && post->failed()) fate = "failed";

  std::string text;
  const auto add = [&](const std::string& clause) { text += (text.empty() ? "" : "; ") + clause; };
  const std::uint64_t finished = post->history.finished();
  const std::uint64_t started = post->history.started();
  if (started > finished) {
    add(fmt::format("{} in {}", fate != nullptr ? fate : "is", describe_call(*post, started)));
    const int peer = post->waits_for;
    if (fate == nullptr && post->waits_in == started && peer != nobody) {
      text += fmt::format(", waiting for rank {}", peer);
    }
  } else if (fate != nullptr) {
    add(fate);
  }
  if (const int peer = post->pending_transfer.peer; peer != nobody && fate == nullptr) {
    add("is in " + describe_transfer(post->pending_transfer, peer));
    if (peer != any_source) text += fmt::format(", waiting for rank {}", peer);
  }
  if (text.empty()) add("is in no call");
  if (finished > 0) add("last finished " + describe_call(*post, finished));
  if (const int peer = post->last_transfer.peer; peer != nobody) {
    add("last transfer was " + describe_transfer(post->last_transfer, peer));
  }
  return text;
}

}  // namespace shoal::detail
