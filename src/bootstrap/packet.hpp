// What ranks say to each other while a job starts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/wire.hpp"
#include "shoal/error.hpp"

namespace shoal::detail {

// The encoding of `hello` and `refusal` never changes, so that any two versions can part cleanly.
struct Packet {
  enum class Kind : std::uint32_t {
    hello,    // From a guest: its rank, the job's size, and the token as text.
    refusal,  // From the host: a code, and the message as text.
    welcome,  // From the host, with the job's file.
    ready,    // From a guest, with its own file.
    files,    // From the host, with some of the guests' files.
    start,    // From the host.
    give_up,  // From a guest whose time is up.
  };
  static constexpr std::size_t longest_text = 4000;
  static constexpr std::size_t longest = longest_text + 32;

  std::string encode() const;
  // Nothing for anything but a valid packet.
  static std::optional<Packet> decode(std::string_view bytes);

  Kind kind;
  int rank = 0;
  int size = 1;
  ErrorCode code = ErrorCode::mismatch;
  std::string text{};
  std::uint32_t version = wire_version;
};

}  // namespace shoal::detail
