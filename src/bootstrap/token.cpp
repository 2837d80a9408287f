#include "bootstrap/token.hpp"

#include <sys/stat.h>

#include <bit>
#include <fstream>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "base/process.hpp"

namespace shoal::detail {
namespace {

constexpr std::array<char, 8> magic = {'s', 'h', 'o', 'a', 'l', 'r', 'o', 'o'};
constexpr std::uint64_t format_version = 1;

struct Contents {
  std::array<char, 8> magic;
  std::uint64_t version;
  std::uint64_t checksum;  // Of all the bytes, with this as 0.
  std::uint64_t host;      // 0 if unknown.
  std::array<char, 32> secret;
  std::array<char, sizeof(RootInfo) - 64> unused;
};

std::uint64_t checksum_of(Contents contents) {
  contents.checksum = 0;
  return Hash().add({reinterpret_cast<const char*>(&contents), sizeof contents}).value();
}

// Abstract sockets reach as far as one network namespace of one running kernel.
std::uint64_t this_host() {
  std::string boot;
  struct stat network {};
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot) ||
      stat("/proc/thread-self/ns/net", &network) != 0) {
    return 0;
  }
  return Hash().add(boot).add(network.st_ino).value();
}

}  // namespace

RootInfo make_token() {
  Contents contents{magic, format_version, 0, this_host(), {}, {}};
  fill_random(std::as_writable_bytes(std::span(contents.secret)));
  contents.checksum = checksum_of(contents);
  return std::bit_cast<RootInfo>(contents);
}

std::string read_token(const RootInfo& info, std::string_view source) {
  const auto contents = std::bit_cast<Contents>(info);
  if (contents.magic != magic || contents.checksum != checksum_of(contents)) {
    fail(ErrorCode::invalid_argument,
         "init: {} is not valid. All {} bytes must reach every rank unchanged.", source,
         sizeof info);
  }
  if (contents.version != format_version) {
    fail(ErrorCode::mismatch, "init: {} has format {}, but this version of Shoal reads format {}.",
         source, contents.version, format_version);
  }
  const std::uint64_t here = this_host();
  if (contents.host != here && contents.host != 0 && here != 0) {
    fail(ErrorCode::unsupported,
         "init: {} was made in another host or network namespace, and this version runs in one "
         "host only.",
         source);
  }
  return {contents.secret.data(), contents.secret.size()};
}

}  // namespace shoal::detail
