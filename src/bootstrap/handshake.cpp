#include "bootstrap/handshake.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include "bootstrap/user_secret.hpp"

namespace shoal::detail {
namespace {

using Kind = Packet::Kind;

// A client of a lower version sends the token itself in its hello, and is told to upgrade.
constexpr std::uint32_t first_version_with_proofs = 3;

std::string job_hash(const Credentials& credentials) {
  const char* source = credentials.token.empty() ? "user's secret" : "token";
  return std::string(bytes_in(mac_of("", {"bootstrap job", credentials.identity, source})));
}

Mac proof_by(std::string_view side, const std::string& secret, const Packet& hello,
             const Packet& challenge) {
  return mac_of(secret, {side, hello.encode(), challenge.encode()});
}

constexpr std::string_view client_side = "bootstrap client";
constexpr std::string_view server_side = "bootstrap server";

Packet packet_of(const Mac& proof) {
  return {.kind = Kind::proof, .text = std::string(bytes_in(proof))};
}

std::optional<Mac> proof_in(const Packet& packet) {
  if (packet.kind != Kind::proof || packet.text.size() != sizeof(Mac)) return std::nullopt;
  return from_bytes<Mac>(packet.text);
}

}  // namespace

std::string Credentials::socket_name(std::string_view at_address) const {
  const Mac hash = mac_of(token, {"bootstrap socket", identity, at_address});
  std::string name = fmt::format("shoal-{}-", geteuid());
  for (std::size_t i = 0; i < 16; ++i) name += fmt::format("{:02x}", static_cast<int>(hash[i]));
  return name;
}

const std::string& Credentials::secret(bool remote) const {
  if (!needs_user_secret(remote)) return token;
  if (cached_user_secret.empty()) cached_user_secret = user_secret();
  return cached_user_secret;
}

ClientHandshake::ClientHandshake(const Credentials& credentials, bool remote, Packet claim)
    : credentials_(credentials), remote_(remote), hello_(std::move(claim)) {
  hello_.text = std::string(bytes_in(make_nonce())) + job_hash(credentials);
}

std::optional<std::string> ClientHandshake::address_in(const Packet& packet) {
  if (packet.kind != Kind::challenge || packet.text.size() < sizeof(Nonce)) return std::nullopt;
  return packet.text.substr(sizeof(Nonce));
}

std::optional<Packet> ClientHandshake::answer(const Packet& packet) {
  if (state_ != HandshakeState::pending) return std::nullopt;
  if (!expected_ && address_in(packet)) {
    const std::string& secret = credentials_.secret(remote_);
    expected_ = proof_by(server_side, secret, hello_, packet);
    return packet_of(proof_by(client_side, secret, hello_, packet));
  }
  const std::optional<Mac> proof = proof_in(packet);
  if (expected_ && proof && same_mac(*proof, *expected_)) {
    state_ = HandshakeState::accepted;
  } else {
    const bool denied = expected_ && packet.kind == Kind::denial;
    state_ = denied ? HandshakeState::wrong_secret : HandshakeState::unrelated;
  }
  return std::nullopt;
}

std::optional<Packet> ServerHandshake::answer(const Packet& packet) {
  if (state_ != HandshakeState::pending) return std::nullopt;
  return challenge_ ? verify(packet) : challenge(packet);
}

std::optional<Packet> ServerHandshake::challenge(const Packet& hello) {
  state_ = HandshakeState::unrelated;
  if (hello.kind != Kind::hello && hello.kind != Kind::server_hello) return std::nullopt;
  if (hello.version < first_version_with_proofs) {
    return Packet{.kind = Kind::error,
                  .text = fmt::format("init: rank {} speaks protocol {}, but the rank that listens "
                                      "speaks {}. Every rank needs the same version of Shoal.",
                                      hello.rank, hello.version, wire_version)};
  }
  if (hello.text.size() != sizeof(Nonce) + sizeof(Mac) ||
      !hello.text.ends_with(job_hash(credentials_))) {
    return std::nullopt;
  }
  state_ = HandshakeState::pending;
  hello_ = hello;
  challenge_ = {.kind = Kind::challenge,
                .text = std::string(bytes_in(make_nonce())) + credentials_.address};
  return challenge_;
}

std::optional<Packet> ServerHandshake::verify(const Packet& packet) {
  const std::optional<Mac> proof = proof_in(packet);
  // A client that cannot read its secret sends a denial.
  if (!proof && packet.kind != Kind::denial) {
    state_ = HandshakeState::unrelated;
    return std::nullopt;
  }
  try {
    const std::string& secret = credentials_.secret(remote_);
    if (proof && same_mac(*proof, proof_by(client_side, secret, hello_, *challenge_))) {
      state_ = HandshakeState::accepted;
      return packet_of(proof_by(server_side, secret, hello_, *challenge_));
    }
  } catch (const Error& error) {
    problem_ = error.what();
  }
  state_ = HandshakeState::wrong_secret;
  return Packet{.kind = Kind::denial};
}

Mac derive_job_key(std::string_view secret, const Nonce& salt) {
  return mac_of(secret, {"job key", bytes_in(salt)});
}

std::string how_to_share_the_secret() {
  return "Hosts that share no home folder each make their own. Copy ~/.shoal/secret from rank 0's "
         "host to the others, as with `scp -rp ~/.shoal HOST:`, or set SHOAL_TOKEN to a secret, "
         "the same on every rank.";
}

}  // namespace shoal::detail
