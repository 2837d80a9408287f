#include "bootstrap/meeting.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "bootstrap/host.hpp"
#include "bootstrap/socket.hpp"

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
                                             const Socket& host, Clock::time_point deadline) {
  if (!host.is_remote() && !host.peer_is_this_user()) {
    fail(ErrorCode::system, "init: the job's socket belongs to a process of another user.");
  }
  const Descriptor door =
      meeting.open_door && !host.is_remote() ? meeting.open_door() : Descriptor();
  if (!host.send({.kind = Kind::hello, .rank = meeting.rank, .size = meeting.size, .text = token},
                 deadline, {&door, door ? 1U : 0U})) {
    return std::nullopt;
  }
  std::size_t card_bytes = 0;
  std::vector<std::string> cards;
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
      // Some other service may hold the port, while the host starts right here.
      if (host.is_remote() && !host_rank && Socket::connect(name_for(token))) return std::nullopt;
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
    } else if (packet->kind == Kind::welcome && host.is_remote()) {
      host_rank = packet->rank;
      host.send({.kind = Kind::ready}, deadline);
    } else if (packet->kind == Kind::card_wanted && meeting.make_card) {
      Endpoint proven;
      packet->text.copy(reinterpret_cast<char*>(&proven), sizeof proven);
      const std::string card =
          meeting.make_card(host.is_remote() ? host.own_address() : proven, !host.is_remote());
      card_bytes = card.size();
      host.send({.kind = Kind::card, .text = card}, deadline);
    } else if (packet->kind == Kind::cards && card_bytes != 0) {
      for (std::size_t at = 0; at < packet->text.size(); at += card_bytes)
        cards.push_back(packet->text.substr(at, card_bytes));
    } else if (packet->kind == Kind::files) {
      std::move(attached.begin(), attached.end(), std::back_inserter(files));
    } else if (packet->kind == Kind::start) {
      if (std::ssize(cards) == meeting.size) meeting.read_cards(cards);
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
    if (auto listener = meeting.may_host ? Socket::listen(name) : std::nullopt) {
      return host(meeting, token, std::move(*listener), deadline);
    }
    std::optional<Socket> socket = Socket::connect(name);
    const std::vector<Endpoint> door =
        !socket && meeting.find_door ? meeting.find_door() : std::vector<Endpoint>();
    if (auto remote = Socket::dial(door, meeting.may_be_here)) {
      // The door opens after the name, so if the host is here, this finds it now.
      socket = Socket::connect(name);
      if (!socket) socket = std::move(remote);
    }
    if (auto files = socket ? visit(meeting, token, *socket, deadline) : std::nullopt)
      return std::move(*files);
    if (Clock::now() >= deadline) {
      fail(ErrorCode::timeout, "init: timed out after {:g} s: {} never started, {}.",
           meeting.timeout.count(), meeting.may_host ? "the rest of the job" : "rank 0",
           door.empty()
               ? "or is in a host whose address is unknown"
               : fmt::format("has another token, or cannot be reached at {}", door.front().text()));
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace shoal::detail
