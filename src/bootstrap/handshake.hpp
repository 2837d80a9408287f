// How a joining rank (the client) and the listening rank (the server) prove to each other that they
// hold the job's secret, without sending it. These classes only turn packets into packets.
//
//   client: hello      its nonce, and a hash of the job's identity
//   server: challenge  its nonce, and the address in its socket's name
//   client: proof      a keyed hash of both packets
//   server: proof      another such hash, or `denial`
//
// The client goes first, so that a stranger who connects gets nothing to test guesses against.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/authentication.hpp"
#include "bootstrap/packet.hpp"

namespace shoal::detail {

// What tells a job from others.
struct Credentials {
  // Anybody can list the names of local sockets, so this is a one-way hash.
  std::string socket_name(std::string_view at_address) const;
  std::string socket_name() const { return socket_name(address); }
  // In one host the kernel vouches for the user, so only remote peers need the user's secret.
  bool needs_user_secret(bool remote) const { return remote && token.empty(); }
  // Throws if that is the user's secret, and it cannot be read.
  const std::string& secret(bool remote) const;

  std::string token{};     // Secret, and may be empty.
  std::string identity{};  // Not secret, and the same in all hosts.
  std::string address{};   // Of rank 0, as this host resolves it. Other hosts may differ.
  mutable std::string cached_user_secret{};
};

enum class HandshakeState : std::uint8_t {
  pending,
  accepted,
  wrong_secret,  // The peer has the job's identity, but the two secrets differ.
  stranger,
};

// The credentials must outlive either class.
class ClientHandshake {
 public:
  // `claim` is a `hello` or a `rival` with no text.
  ClientHandshake(const Credentials& credentials, bool remote, Packet claim);

  const Packet& hello() const { return hello_; }
  // Returns what to send back, if anything. Throws as `Credentials::secret` does.
  std::optional<Packet> answer(const Packet& packet);
  HandshakeState state() const { return state_; }

  // Nothing unless this is a challenge.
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

  // Returns what to send back, if anything. A stranger cannot make it throw.
  std::optional<Packet> answer(const Packet& packet);
  HandshakeState state() const { return state_; }
  // Once the state is `accepted` or `wrong_secret`.
  const Packet& hello() const { return hello_; }
  // Why this side has no secret to compare, or empty.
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

// The key of the job's later connections. The salt may be public.
Mac derive_job_key(std::string_view secret, const Nonce& salt);

// Ends the error of either side, when their users' secrets differ.
std::string how_to_share_the_secret();

}  // namespace shoal::detail
