// The layouts are spelled out again here, so that a change to either does not go unnoticed.
#include "fuzz_target.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "base/hash.hpp"
#include "bootstrap/handshake.hpp"
#include "bootstrap/packet.hpp"
#include "bootstrap/token.hpp"

namespace shoal::detail {
namespace {

void require(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(std::string("broken promise: ") + promise);
}

template <class Word>
Word word_at(std::string_view bytes, std::size_t offset) {
  Word word{};
  std::memcpy(&word, bytes.data() + offset, sizeof word);
  return word;
}

void check_packet(std::string_view bytes) {
  const auto packet = Packet::decode(bytes);
  if (bytes.size() < 32 || bytes.size() > 4032 || !bytes.starts_with("shoaljob")) {
    return require(!packet, "a packet has the magic, a whole head and a bounded text");
  }
  const auto field = [&](int index) { return word_at<std::uint32_t>(bytes, 8 + 4 * index); };
  const std::uint32_t kind = field(1), rank = field(2), size = field(3), code = field(4);
  const bool valid = kind <= 15 && rank < size && size <= 65536 && code >= 1 && code <= 9 &&
                     field(5) == bytes.size() - 32;
  require(packet.has_value() == valid, "a packet decodes just when all its fields are in range");
  if (!packet) return;
  require(packet->version == field(0) && packet->kind == static_cast<Packet::Kind>(kind) &&
              packet->rank == static_cast<int>(rank) && packet->size == static_cast<int>(size) &&
              packet->code == static_cast<ErrorCode>(code) && packet->text == bytes.substr(32),
          "each field comes from its place");
  require(packet->encode() == bytes, "a packet has one encoding");
}

constexpr std::size_t version_at = 8, checksum_at = 16, host_at = 24, secret_at = 32;
constexpr std::size_t first_port_at = 80, on_request_at = 496;

void expect_reading(const std::string& token, std::optional<ErrorCode> refusal) {
  try {
    const std::string secret = read_token(word_at<RootInfo>(token, 0), "the fuzzed token");
    require(!refusal, "a bad token is refused");
    require(secret == token.substr(secret_at, 32), "a token gives its secret");
  } catch (const Error& error) {
    require(error.code() == refusal, "a token is refused only for its own fault");
    require(std::string_view(error.what()).starts_with("init: the fuzzed token "),
            "a refusal names the token's source");
  }
}

void check_token(std::string_view flips) {
  static const RootInfo made = make_token();
  const std::string original(reinterpret_cast<const char*>(&made), sizeof made);
  std::string token = original;
  for (std::size_t at = 0; at < std::min(flips.size(), token.size()); ++at) {
    token[at] = static_cast<char>(token[at] ^ flips[at]);
  }
  if (token != original) expect_reading(token, ErrorCode::invalid_argument);

  // With its checksum mended, the token reaches the later checks.
  token.replace(checksum_at, 8, 8, '\0');
  const std::uint64_t checksum = Hash().add(token).value();
  std::memcpy(&token[checksum_at], &checksum, sizeof checksum);
  const auto here = word_at<std::uint64_t>(original, host_at);
  const auto there = word_at<std::uint64_t>(token, host_at);
  std::optional<ErrorCode> refusal;
  if (!token.starts_with("shoalroo")) {
    refusal = ErrorCode::invalid_argument;
  } else if (word_at<std::uint64_t>(token, version_at) != 1) {
    refusal = ErrorCode::mismatch;
  } else if (here != 0 && there != 0 && here != there &&
             word_at<std::uint16_t>(token, first_port_at) == 0 && token[on_request_at] == 0) {
    refusal = ErrorCode::unsupported;
  }
  expect_reading(token, refusal);
}

// As a TCP socket cuts its stream into packets. Stops at the first that is not valid.
std::vector<Packet> packets_in(std::string_view stream) {
  std::vector<Packet> packets;
  while (stream.size() >= Packet::head_bytes) {
    const std::size_t length = Packet::length_of(stream);
    require(length <= Packet::longest, "a length is bounded before it is used");
    const auto packet = Packet::decode(stream.substr(0, length));
    if (!packet) break;
    packets.push_back(*packet);
    stream.remove_prefix(length);
  }
  return packets;
}

const Credentials fuzzed_job{.token = "a token that no input holds", .identity = "job"};
const Packet fuzzed_claim{.kind = Packet::Kind::hello, .rank = 1, .size = 2};

// To either side, both as its first packets and after a true hello.
void check_strangers_packets(std::string_view stream) {
  ClientHandshake client(fuzzed_job, true, fuzzed_claim);
  ServerHandshake fresh(fuzzed_job, true);
  ServerHandshake greeted(fuzzed_job, true);
  require(greeted.answer(client.hello()).has_value(), "a true hello is challenged");
  for (const Packet& packet : packets_in(stream)) {
    client.answer(packet);
    for (ServerHandshake* server : {&fresh, &greeted}) {
      const auto reply = server->answer(packet);
      require(!reply || reply->kind != Packet::Kind::proof, "a stranger is given no proof");
      require(server->state() != HandshakeState::accepted, "a stranger is no client");
    }
    require(client.state() != HandshakeState::accepted, "a stranger is no server");
  }
}

// The first byte chooses one of a true handshake's four packets, and the rest flip its bits.
void check_altered_handshake(std::string_view input) {
  if (input.empty()) return;
  const int target = static_cast<std::uint8_t>(input[0]) % 4;
  const std::string_view flips = input.substr(1);
  ClientHandshake client(fuzzed_job, true, fuzzed_claim);
  ServerHandshake server(fuzzed_job, true);
  bool altered = false;
  std::optional<Packet> packet = client.hello();
  for (int step = 0; step < 4 && packet; ++step) {
    if (step == target) {
      const Packet sent = *packet;
      std::string bytes = sent.encode();
      for (std::size_t at = 0; at < std::min(flips.size(), bytes.size()); ++at)
        bytes[at] = static_cast<char>(bytes[at] ^ flips[at]);
      packet = Packet::decode(bytes);
      // Of a proof, only the kind and the text are ever read.
      altered = !packet || (step < 2 ? bytes != sent.encode()
                                     : packet->kind != sent.kind || packet->text != sent.text);
    }
    if (packet) packet = step % 2 == 0 ? server.answer(*packet) : client.answer(*packet);
  }
  require((client.state() == HandshakeState::accepted) == !altered,
          "a client accepts just the handshake that nobody has altered");
  require((server.state() == HandshakeState::accepted) == (!altered || target == 3),
          "a server accepts just the handshake that nobody has altered");
}

}  // namespace
}  // namespace shoal::detail

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  shoal::detail::check_packet(bytes);
  shoal::detail::check_token(bytes);
  shoal::detail::check_strangers_packets(bytes);
  shoal::detail::check_altered_handshake(bytes);
  return 0;
}
