// The layouts of packets and root info are spelled out again here, so that a change is noticed.
#include "fuzz_target.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "base/hash.hpp"
#include "bootstrap/handshake.hpp"
#include "bootstrap/packet.hpp"
#include "bootstrap/root_info.hpp"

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
    return require(!packet, "a packet has the magic, a whole header and a bounded text");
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

constexpr std::size_t version_at = 8, checksum_at = 16, host_at = 24, token_at = 32;
constexpr std::size_t first_port_at = 80, on_request_at = 496;

void expect_reading(const std::string& info, std::optional<ErrorCode> expected_error) {
  try {
    const std::string token = token_of(word_at<RootInfo>(info, 0), "the fuzzed root info");
    require(!expected_error, "bad root info is refused");
    require(token == info.substr(token_at, 32), "root info gives its token");
  } catch (const Error& error) {
    require(error.code() == expected_error, "root info is refused only for its own fault");
    require(std::string_view(error.what()).starts_with("init: the fuzzed root info "),
            "an error names the root info's source");
  }
}

void check_root_info(std::string_view flips) {
  static const RootInfo made = new_root_info();
  const std::string original(reinterpret_cast<const char*>(&made), sizeof made);
  std::string info = original;
  for (std::size_t at = 0; at < std::min(flips.size(), info.size()); ++at) {
    info[at] = static_cast<char>(info[at] ^ flips[at]);
  }
  if (info != original) expect_reading(info, ErrorCode::invalid_argument);

  // With its checksum repaired, the root info reaches the later checks.
  info.replace(checksum_at, 8, 8, '\0');
  const std::uint64_t checksum = Hash().add(info).value();
  std::memcpy(&info[checksum_at], &checksum, sizeof checksum);
  const auto here = word_at<std::uint64_t>(original, host_at);
  const auto there = word_at<std::uint64_t>(info, host_at);
  std::optional<ErrorCode> expected_error;
  if (!info.starts_with("shoalroo")) {
    expected_error = ErrorCode::invalid_argument;
  } else if (word_at<std::uint64_t>(info, version_at) != 1) {
    expected_error = ErrorCode::mismatch;
  } else if (here != 0 && there != 0 && here != there &&
             word_at<std::uint16_t>(info, first_port_at) == 0 && info[on_request_at] == 0) {
    expected_error = ErrorCode::unsupported;
  }
  expect_reading(info, expected_error);
}

// Cuts a stream into packets as a TCP socket does. Stops at the first that is not valid.
std::vector<Packet> packets_in(std::string_view stream) {
  std::vector<Packet> packets;
  while (stream.size() >= Packet::header_bytes) {
    const std::size_t length = Packet::length_of(stream);
    require(length <= Packet::max_bytes, "a length is bounded before it is used");
    const auto packet = Packet::decode(stream.substr(0, length));
    if (!packet) break;
    packets.push_back(*packet);
    stream.remove_prefix(length);
  }
  return packets;
}

const Credentials fuzzed_job{.token = "a token that no input holds", .identity = "job"};
const Packet fuzzed_claim{.kind = Packet::Kind::hello, .rank = 1, .size = 2};

// Feeds the packets to both sides, and to a server both before and after a valid hello.
void check_outsiders_packets(std::string_view stream) {
  ClientHandshake client(fuzzed_job, true, fuzzed_claim);
  ServerHandshake fresh(fuzzed_job, true);
  ServerHandshake greeted(fuzzed_job, true);
  require(greeted.answer(client.hello()).has_value(), "a true hello is challenged");
  for (const Packet& packet : packets_in(stream)) {
    client.answer(packet);
    for (ServerHandshake* server : {&fresh, &greeted}) {
      const auto reply = server->answer(packet);
      require(!reply || reply->kind != Packet::Kind::proof, "an outsider is given no proof");
      require(server->state() != HandshakeState::accepted, "an outsider is no client");
    }
    require(client.state() != HandshakeState::accepted, "an outsider is no server");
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
  shoal::detail::check_root_info(bytes);
  shoal::detail::check_outsiders_packets(bytes);
  shoal::detail::check_altered_handshake(bytes);
  return 0;
}
