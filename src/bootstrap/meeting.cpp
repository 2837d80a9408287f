#include "bootstrap/meeting.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "bootstrap/host.hpp"
#include "bootstrap/local_socket.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;

// Anybody can list the names, so the token itself stays out of it.
std::string name_for(const std::string& token) {
  return fmt::format("shoal-{}-{:016x}", geteuid(), Hash().add(token).value());
}

// Nothing if the host went before it had let us in: another rank may take its place.
std::optional<std::vector<Descriptor>> visit(const Meeting& meeting, const std::string& token,
                                             const LocalSocket& host, Clock::time_point deadline) {
  if (!host.peer_is_this_user()) {
    fail(ErrorCode::system, "init: the job's socket belongs to a process of another user.");
  }
  if (!host.send({.kind = Kind::hello, .rank = meeting.rank, .size = meeting.size, .text = token},
                 deadline)) {
    return std::nullopt;
  }
  std::optional<int> host_rank;
  std::vector<Descriptor> files;
  for (bool gave_up = false;;) {
    pollfd readable = host.readable();
    wait_for_any({&readable, 1}, deadline);
    auto [closed, packet, attached] = host.receive();
    if (closed && !host_rank) return std::nullopt;
    if (closed)
      fail(ErrorCode::peer_died, "init: rank {} died while the job was starting.", *host_rank);
    if (!packet) {
      if (Clock::now() < deadline) continue;
      if (std::exchange(gave_up, true)) {
        fail(ErrorCode::timeout, "init: timed out after {:g} s: {} does not answer.",
             meeting.timeout.count(),
             host_rank ? fmt::format("rank {}", *host_rank) : "the first rank to arrive");
      }
      // Only the host knows who is missing.
      deadline = deadline_after(2s);
      host.send({.kind = Kind::give_up, .text = fmt::format("{:g}", meeting.timeout.count())},
                deadline);
    } else if (packet->kind == Kind::refusal) {
      throw Error(packet->code, packet->text);
    } else if (packet->kind == Kind::welcome && attached.size() == 1) {
      host_rank = packet->rank;
      const Descriptor own = meeting.enter(std::move(attached.front()));
      host.send({.kind = Kind::ready}, deadline, {&own, 1});
    } else if (packet->kind == Kind::files) {
      std::move(attached.begin(), attached.end(), std::back_inserter(files));
    } else if (packet->kind == Kind::start) {
      return files;
    }
  }
}

}  // namespace

std::vector<Descriptor> meet(const Meeting& meeting) {
  const Clock::time_point deadline = deadline_after(meeting.timeout);
  for (std::chrono::microseconds pause = 100us;;
       pause = std::min<decltype(pause)>(2 * pause, 50ms)) {
    const std::string token = meeting.token();
    if (token.size() > Packet::longest_text) {
      fail(ErrorCode::invalid_argument, "init: the job's token is longer than {} bytes.",
           Packet::longest_text);
    }
    const std::string name = name_for(token);
    if (auto listener = meeting.may_host ? LocalSocket::listen(name) : std::nullopt) {
      return host(meeting, token, std::move(*listener), deadline);
    }
    if (const auto socket = LocalSocket::connect(name)) {
      if (auto files = visit(meeting, token, *socket, deadline)) return std::move(*files);
    }
    if (Clock::now() >= deadline) {
      fail(ErrorCode::timeout,
           "init: timed out after {:g} s: {} is not in this host, or never started.",
           meeting.timeout.count(), meeting.may_host ? "the rest of the job" : "rank 0");
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace shoal::detail
