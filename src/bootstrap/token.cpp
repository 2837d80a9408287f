#include "bootstrap/token.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <fstream>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "base/process.hpp"

namespace shoal::detail {
namespace {

constexpr std::array<char, 8> token_magic = {'s', 'h', 'o', 'a', 'l', 'r', 'o', 'o'};
constexpr std::uint64_t format_version = 1;

struct Contents {
  std::array<char, 8> magic;
  std::uint64_t version;
  std::uint64_t checksum;  // Of all the bytes, with this as 0.
  std::uint64_t host;      // 0 if unknown.
  std::array<char, 32> secret;
  std::array<Endpoint, max_door_addresses> door;  // The unused ones have port 0.
  std::uint8_t door_on_request;
  std::array<char, 15> unused;
};

std::uint64_t checksum_of(Contents contents) {
  contents.checksum = 0;
  return Hash().add({reinterpret_cast<const char*>(&contents), sizeof contents}).value();
}

bool is_foreign(const Contents& contents) {
  const std::uint64_t here = this_host();
  return contents.host != here && contents.host != 0 && here != 0;
}

}  // namespace

std::uint64_t this_kernel() {
  std::string boot;
  return std::ifstream("/proc/sys/kernel/random/boot_id") >> boot ? Hash().add(boot).value() : 0;
}

// Abstract sockets reach as far as one network namespace of one running kernel.
std::uint64_t this_host() {
  const std::uint64_t kernel = this_kernel();
  struct stat network {};
  if (kernel == 0 || stat("/proc/thread-self/ns/net", &network) != 0) return 0;
  return Hash().add(kernel).add(network.st_ino).value();
}

RootInfo make_token(const std::vector<Endpoint>& door) {
  return with_door(make_token_with_door_on_request(), door);
}

RootInfo make_token_with_door_on_request() {
  Contents contents{token_magic, format_version, 0, this_host(), {}, {}, 1, {}};
  fill_random(std::as_writable_bytes(std::span(contents.secret)));
  contents.checksum = checksum_of(contents);
  return std::bit_cast<RootInfo>(contents);
}

RootInfo with_door(const RootInfo& info, const std::vector<Endpoint>& door) {
  auto contents = std::bit_cast<Contents>(info);
  std::copy_n(door.begin(), std::min(door.size(), contents.door.size()), contents.door.begin());
  contents.door_on_request = 0;
  contents.checksum = checksum_of(contents);
  return std::bit_cast<RootInfo>(contents);
}

bool are_from_one_host(const std::vector<RootInfo>& tokens) {
  const auto host_of = [](const RootInfo& info) { return std::bit_cast<Contents>(info).host; };
  return std::all_of(tokens.begin(), tokens.end(),
                     [&](const RootInfo& each) { return host_of(each) == host_of(tokens[0]); });
}

bool must_request_door(const RootInfo& info) {
  const auto contents = std::bit_cast<Contents>(info);
  return is_foreign(contents) && contents.door_on_request != 0;
}

std::string read_token(const RootInfo& info, std::string_view source) {
  const auto contents = std::bit_cast<Contents>(info);
  if (contents.magic != token_magic || contents.checksum != checksum_of(contents)) {
    fail(ErrorCode::invalid_argument,
         "init: {} is not valid. All {} bytes must reach every rank unchanged.", source,
         sizeof info);
  }
  if (contents.version != format_version) {
    fail(ErrorCode::mismatch, "init: {} has format {}, but this version of Shoal reads format {}.",
         source, contents.version, format_version);
  }
  if (is_foreign(contents) && contents.door[0].port == 0 && contents.door_on_request == 0) {
    fail(ErrorCode::unsupported,
         "init: {} was made in another host or network namespace, which has no outside address or "
         "has SHOAL_TRANSPORT=shm.",
         source);
  }
  return {contents.secret.data(), contents.secret.size()};
}

std::vector<Endpoint> door_of(const RootInfo& info) {
  const auto contents = std::bit_cast<Contents>(info);
  if (!is_foreign(contents)) return {};
  const auto is_unused = [](const Endpoint& each) { return each.port == 0; };
  return {contents.door.begin(),
          std::find_if(contents.door.begin(), contents.door.end(), is_unused)};
}

}  // namespace shoal::detail
