// The handshake that opens every connection between ranks. Each end proves that it holds the job's
// key without sending it:
//
//   dialer:   Hello, with both ranks, the path and a nonce
//   acceptor: Reply, with a nonce
//   dialer:   a MAC of the hello and that nonce
//   acceptor: Reply, with its verdict and a MAC of all three
//
// The acceptor proves itself last, so a dialer without the key gets no MAC, and a dialer that has
// finished knows that it was admitted.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/authentication.hpp"
#include "transport/net/frame.hpp"

namespace shoal::detail {

struct Hello {
  enum class Purpose : std::uint16_t { connect, close };

  std::uint32_t version;
  std::uint32_t from;
  std::uint32_t to;
  std::uint16_t path;
  Purpose purpose;
  Nonce nonce;  // In a close notice, a MAC of the other fields.
};

struct Reply {
  enum class Status : std::uint32_t {
    challenge,
    admitted,
    rejected,       // The acceptor presumes the dialer dead.
    no_descriptor,  // The acceptor has no free descriptor. In place of a challenge, it has no MAC.
  };

  std::uint32_t version;
  Status status;
  std::array<std::byte, 32> value;  // A nonce or a MAC.
};

// One end's state machine. It does no input or output, and allocates nothing.
class Handshake {
 public:
  enum class State : std::uint8_t {
    waiting,
    proven,        // The acceptor has authenticated `hello`, and must now call `decide`.
    decided,       // See `verdict`.
    close_notice,  // The rank in `hello` is leaving.
    failed,
  };

  static Handshake dial(const Key& key, std::uint32_t rank, std::uint32_t peer, std::uint16_t path);
  static Handshake accept(const Key& key, std::uint32_t rank, std::uint32_t ranks);
  // Tells a peer that this rank is leaving. It takes no challenge, and so reaches a stopped peer.
  // That is safe because a replay can only repeat what stays true for the life of the key.
  static Handshake close_notice(const Key& key, std::uint32_t rank, std::uint32_t peer);
  // The only message that an acceptor sends on a connection that it cannot keep.
  static Reply no_descriptor();

  State state() const { return state_; }
  const Hello& hello() const { return hello_; }
  Reply::Status verdict() const { return verdict_; }
  void decide(Reply::Status verdict);

  // Room for the rest of the next message, and never for more. Empty unless the state is `waiting`.
  std::span<std::byte> input();
  void received(std::size_t bytes);
  std::span<const std::byte> output() const;
  void sent(std::size_t bytes) { sent_ += bytes; }

 private:
  enum class Step : std::uint8_t { hello, challenge, proof, verdict };

  Handshake(const Key& key, Step step) : key_(key), step_(step) {}
  template <class T>
  void send(const T& message);
  State on_hello(const Hello& hello);
  State on_challenge(const Reply& reply);
  State on_verdict(const Reply& reply);
  Mac dialer_mac() const;
  Mac acceptor_mac() const;
  Mac close_notice_mac() const;

  Key key_;
  Step step_;  // The message that this end awaits.
  State state_ = State::waiting;
  std::uint32_t rank_ = 0;
  std::uint32_t ranks_ = 0;
  Hello hello_{};
  Nonce challenge_{};
  Reply::Status verdict_ = Reply::Status::challenge;
  std::array<std::byte, sizeof(Hello)> input_{};
  std::size_t received_ = 0;
  // Holds everything that either end ever sends.
  std::array<std::byte, 2 * sizeof(Reply)> output_{};
  std::size_t queued_ = 0;
  std::size_t sent_ = 0;
};

}  // namespace shoal::detail
