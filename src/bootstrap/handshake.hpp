// How a bootstrap client and the server prove to each other that they hold the job's secret,
// without sending it. These classes only turn packets into packets, and touch no socket.
//
//   client: hello      its nonce, and a hash of the job's identity
//   server: challenge  its nonce, and the address from which its Unix socket is named
//   client: proof      a keyed hash of both packets
//   server: proof      another such hash, or `denial`
//
// The client proves first, so that an outsider who connects gets no hash to test guesses against.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/authentication.hpp"
#include "bootstrap/packet.hpp"

namespace shoal::detail {

// What identifies a job, and authenticates its ranks.
struct Credentials {
  // The name of the server's Unix socket. Anybody can list such names, so it is a one-way hash.
  std::string socket_name(std::string_view at_address) const;
  std::string socket_name() const { return socket_name(address); }
  // A job without a token uses the user secret (user_secret.hpp), but only with remote peers: on a
  // Unix socket, the kernel reports the peer's user.
  bool needs_user_secret(bool remote) const { return remote && token.empty(); }
  // The token or the user secret. Throws if it needs the latter, and cannot read it.
  const std::string& secret(bool remote) const;

  std::string token{};     // Secret, and may be empty.
  std::string identity{};  // Not secret, and the same in all hosts.
  std::string address{};   // Rank 0's, as this host resolves it. Other hosts may differ.
  mutable std::string cached_user_secret{};
};

enum class HandshakeState : std::uint8_t {
  pending,
  accepted,
  wrong_secret,  // The peer has the job's identity, but the two secrets differ.
  unrelated,     // The peer belongs to another job, or does not follow the protocol.
};

// The credentials must outlive either class.
class ClientHandshake {
 public:
  // `claim` is a `hello` or a `server_hello`, with no text.
  ClientHandshake(const Credentials& credentials, bool remote, Packet claim);

  const Packet& hello() const { return hello_; }
  // Returns what to send back, if anything. Throws as `Credentials::secret` does.
  std::optional<Packet> answer(const Packet& packet);
  HandshakeState state() const { return state_; }

  // The server's `Credentials::address`, or nothing unless the packet is a challenge.
  static std::optional<std::string> address_in(const Packet& packet);

 private:
  const Credentials& credentials_;
  bool remote_;
  Packet hello_;
  std::optional<Mac> expected_;
  HandshakeState state_ = HandshakeState::pending;
};

class ServerHandshake {
 public:
  ServerHandshake(const Credentials& credentials, bool remote)
      : credentials_(credentials), remote_(remote) {}

  // Returns what to send back, if anything. No packet can make it throw.
  std::optional<Packet> answer(const Packet& packet);
  HandshakeState state() const { return state_; }
  // Valid once the state is `accepted` or `wrong_secret`.
  const Packet& hello() const { return hello_; }
  // Why the server cannot read its user secret, or empty.
  const std::string& problem() const { return problem_; }

 private:
  std::optional<Packet> challenge(const Packet& hello);
  std::optional<Packet> verify(const Packet& packet);

  const Credentials& credentials_;
  bool remote_;
  Packet hello_{Packet::Kind::hello};
  std::optional<Packet> challenge_;
  std::string problem_;
  HandshakeState state_ = HandshakeState::pending;
};

// The key that authenticates the job's data connections. The salt may be public.
Mac derive_job_key(std::string_view secret, const Nonce& salt);

// The advice that ends either side's error when their user secrets differ.
std::string how_to_share_the_secret();

}  // namespace shoal::detail
