#include "transport/net/handshake.hpp"

#include <cstring>

#include "base/wire.hpp"

namespace shoal::detail {

static_assert(sizeof(Hello) == 48 && sizeof(Reply) == 40, "A MAC must cover no padding.");

template <class Message>
Message Handshake::take() {
  Message message;
  std::memcpy(&message, input_.data(), sizeof message);
  return message;
}

template <class Message>
void Handshake::say(const Message& message) {
  std::memcpy(&output_.at(said_), &message, sizeof message);
  said_ += sizeof message;
}

Handshake Handshake::dial(const Key& key, int rank, int peer, int path) {
  Handshake self(key, Step::challenge);
  self.hello_ = {wire_version,
                 static_cast<std::uint32_t>(rank),
                 static_cast<std::uint32_t>(peer),
                 static_cast<std::uint16_t>(path),
                 Hello::Purpose::connect,
                 make_nonce()};
  self.say(self.hello_);
  return self;
}

Handshake Handshake::accept(const Key& key, int rank, int ranks) {
  Handshake self(key, Step::hello);
  self.rank_ = rank;
  self.ranks_ = ranks;
  return self;
}

Handshake Handshake::farewell(const Key& key, int rank, int peer) {
  Handshake self(key, Step::hello);
  self.state_ = State::farewell;
  self.hello_ = {wire_version,
                 static_cast<std::uint32_t>(rank),
                 static_cast<std::uint32_t>(peer),
                 0,
                 Hello::Purpose::farewell,
                 {}};
  self.hello_.nonce = self.farewell_mac();
  self.say(self.hello_);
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

Mac Handshake::farewell_mac() const {
  Hello rest = hello_;
  rest.nonce = {};
  return mac_of(bytes_in(key_), {"shoal data farewell", bytes_in(rest)});
}

std::span<std::byte> Handshake::input() {
  if (state_ != State::waiting) return {};
  const std::size_t length = step_ == Step::hello   ? sizeof(Hello)
                             : step_ == Step::proof ? sizeof(Mac)
                                                    : sizeof(Reply);
  return std::span(input_).first(length).subspan(received_);
}

std::span<const std::byte> Handshake::output() const {
  return std::span(output_).first(said_).subspan(sent_);
}

void Handshake::received(std::size_t bytes) {
  received_ += bytes;
  if (state_ != State::waiting || !input().empty()) return;
  received_ = 0;
  switch (step_) {
    case Step::hello: state_ = on_hello(); break;
    case Step::challenge: state_ = on_challenge(); break;
    case Step::proof:
      state_ = same_mac(take<Mac>(), dialer_mac()) ? State::proven : State::failed;
      break;
    case Step::verdict: state_ = on_verdict(); break;
  }
}

Handshake::State Handshake::on_hello() {
  hello_ = take<Hello>();
  if (hello_.version != wire_version || hello_.to != rank_ || hello_.from >= ranks_ ||
      hello_.from == rank_ || hello_.path >= all_paths) {
    return State::failed;
  }
  if (hello_.purpose == Hello::Purpose::farewell)
    return same_mac(hello_.nonce, farewell_mac()) ? State::farewell : State::failed;
  if (hello_.purpose != Hello::Purpose::connect) return State::failed;
  challenge_ = make_nonce();
  say(Reply{wire_version, Reply::Status::challenge, challenge_});
  step_ = Step::proof;
  return State::waiting;
}

Handshake::State Handshake::on_challenge() {
  const auto reply = take<Reply>();
  if (reply.version != wire_version) return State::failed;
  if (reply.status == Reply::Status::no_descriptor) {
    verdict_ = reply.status;
    return State::decided;
  }
  if (reply.status != Reply::Status::challenge) return State::failed;
  challenge_ = reply.value;
  say(dialer_mac());
  step_ = Step::verdict;
  return State::waiting;
}

Handshake::State Handshake::on_verdict() {
  const auto reply = take<Reply>();
  verdict_ = reply.status;
  return reply.version == wire_version && same_mac(reply.value, acceptor_mac()) ? State::decided
                                                                                : State::failed;
}

void Handshake::decide(Reply::Status verdict) {
  verdict_ = verdict;
  say(Reply{wire_version, verdict, acceptor_mac()});
  state_ = State::decided;
}

}  // namespace shoal::detail
