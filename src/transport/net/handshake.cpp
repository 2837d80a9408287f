#include "transport/net/handshake.hpp"

#include <cstring>

#include "base/wire.hpp"

namespace shoal::detail {

static_assert(sizeof(Hello) == 48 && sizeof(Reply) == 40, "A MAC must cover no padding.");

template <class T>
void Handshake::send(const T& message) {
  std::memcpy(&output_.at(queued_), &message, sizeof message);
  queued_ += sizeof message;
}

Handshake Handshake::dial(const Key& key, std::uint32_t rank, std::uint32_t peer,
                          std::uint16_t path) {
  Handshake self(key, Step::challenge);
  self.hello_ = {wire_version, rank, peer, path, Hello::Purpose::connect, make_nonce()};
  self.send(self.hello_);
  return self;
}

Handshake Handshake::accept(const Key& key, std::uint32_t rank, std::uint32_t ranks) {
  Handshake self(key, Step::hello);
  self.rank_ = rank;
  self.ranks_ = ranks;
  return self;
}

Handshake Handshake::close_notice(const Key& key, std::uint32_t rank, std::uint32_t peer) {
  Handshake self(key, Step::hello);
  self.state_ = State::close_notice;
  self.hello_ = {wire_version, rank, peer, 0, Hello::Purpose::close, {}};
  self.hello_.nonce = self.close_notice_mac();
  self.send(self.hello_);
  return self;
}

Reply Handshake::no_descriptor() { return {wire_version, Reply::Status::no_descriptor, {}}; }

Mac Handshake::dialer_mac() const {
  return mac_of(bytes_in(key_), {"shoal data dialer", bytes_in(hello_), bytes_in(challenge_)});
}

Mac Handshake::acceptor_mac() const {
  return mac_of(bytes_in(key_), {"shoal data acceptor", bytes_in(hello_), bytes_in(challenge_),
                                 bytes_in(verdict_)});
}

Mac Handshake::close_notice_mac() const {
  Hello rest = hello_;
  rest.nonce = {};
  return mac_of(bytes_in(key_), {"shoal data close", bytes_in(rest)});
}

std::span<std::byte> Handshake::input() {
  if (state_ != State::waiting) return {};
  const std::size_t length = step_ == Step::hello   ? sizeof(Hello)
                             : step_ == Step::proof ? sizeof(Mac)
                                                    : sizeof(Reply);
  return std::span(input_).first(length).subspan(received_);
}

std::span<const std::byte> Handshake::output() const {
  return std::span(output_).first(queued_).subspan(sent_);
}

void Handshake::received(std::size_t bytes) {
  received_ += bytes;
  if (state_ != State::waiting || !input().empty()) return;
  received_ = 0;
  const std::string_view message = bytes_in(input_);
  switch (step_) {
    case Step::hello: state_ = on_hello(from_bytes<Hello>(message)); break;
    case Step::challenge: state_ = on_challenge(from_bytes<Reply>(message)); break;
    case Step::proof:
      state_ = same_mac(from_bytes<Mac>(message), dialer_mac()) ? State::proven : State::failed;
      break;
    case Step::verdict: state_ = on_verdict(from_bytes<Reply>(message)); break;
  }
}

Handshake::State Handshake::on_hello(const Hello& hello) {
  hello_ = hello;
  if (hello_.version != wire_version || hello_.to != rank_ || hello_.from >= ranks_ ||
      hello_.from == rank_ || hello_.path >= all_paths) {
    return State::failed;
  }
  if (hello_.purpose == Hello::Purpose::close)
    return same_mac(hello_.nonce, close_notice_mac()) ? State::close_notice : State::failed;
  if (hello_.purpose != Hello::Purpose::connect) return State::failed;
  challenge_ = make_nonce();
  send(Reply{wire_version, Reply::Status::challenge, challenge_});
  step_ = Step::proof;
  return State::waiting;
}

Handshake::State Handshake::on_challenge(const Reply& reply) {
  if (reply.version != wire_version) return State::failed;
  if (reply.status == Reply::Status::no_descriptor) {
    verdict_ = reply.status;
    return State::decided;
  }
  if (reply.status != Reply::Status::challenge) return State::failed;
  challenge_ = reply.value;
  send(dialer_mac());
  step_ = Step::verdict;
  return State::waiting;
}

Handshake::State Handshake::on_verdict(const Reply& reply) {
  verdict_ = reply.status;
  return reply.version == wire_version && same_mac(reply.value, acceptor_mac()) ? State::decided
                                                                                : State::failed;
}

void Handshake::decide(Reply::Status verdict) {
  verdict_ = verdict;
  send(Reply{wire_version, verdict, acceptor_mac()});
  state_ = State::decided;
}

}  // namespace shoal::detail
