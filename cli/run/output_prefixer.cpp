#include "run/output_prefixer.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>

#include "run/signals.hpp"

namespace shoal::cli {
namespace {

// A longer line is broken, which bounds the memory held for a rank.
constexpr std::size_t longest_line = std::size_t{1} << 20;

bool write_all(int destination, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(destination, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd room{destination, POLLOUT, 0};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace

OutputPrefixer::~OutputPrefixer() {
  stop_.writer = {};
  if (thread_.joinable()) thread_.join();
}

Descriptor OutputPrefixer::add(int rank, int destination) {
  Pipe pipe = Pipe::make();
  sources_.push_back({std::move(pipe.reader), destination, fmt::format("[{:{}}] ", rank, digits_)});
  return std::move(pipe.writer);
}

void OutputPrefixer::start() {
  stop_ = Pipe::make();
  thread_ = start_thread_keeping_mask("rank-output", [this] { forward_all(); });
}

void OutputPrefixer::forward_all() {
  std::vector<pollfd> waits(sources_.size() + 1, {stop_.reader.get(), POLLIN, 0});
  while (waits.back().revents == 0) {
    for (std::size_t i = 0; i < sources_.size(); ++i) waits[i].fd = sources_[i].input.get();
    if (poll(waits.data(), waits.size(), -1) < 0) continue;
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      if (waits[i].revents != 0) sources_[i].forward();
    }
  }
  for (RankOutput& source : sources_) {
    int left = 0;
    if (source.input) ioctl(source.input.get(), FIONREAD, &left);
    while (left > 0 && source.input) left -= static_cast<int>(source.forward());
    source.emit(source.pending.size());
  }
}

std::size_t OutputPrefixer::RankOutput::forward() {
  std::array<char, 65536> buffer;
  const ssize_t bytes = read(input.get(), buffer.data(), buffer.size());
  if (bytes <= 0) {
    input = {};
    emit(pending.size());
    return 0;
  }
  pending.append(buffer.data(), bytes);
  if (const std::size_t end = pending.rfind('\n'); end != std::string::npos) emit(end + 1);
  if (pending.size() >= longest_line) emit(pending.size());
  return bytes;
}

void OutputPrefixer::RankOutput::emit(std::size_t bytes) {
  std::string lines;
  for (std::string_view rest(pending.data(), bytes); !rest.empty();) {
    const std::size_t length = std::min(rest.find('\n'), rest.size());
    lines.append(prefix).append(rest.substr(0, length)).push_back('\n');
    rest.remove_prefix(std::min(length + 1, rest.size()));
  }
  pending.erase(0, bytes);
  // If the reader has gone, the rank gets a broken pipe, as it would without --label.
  if (!write_all(destination, lines)) input = {};
}

}  // namespace shoal::cli
