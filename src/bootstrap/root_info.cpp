#include "bootstrap/root_info.hpp"

#include <algorithm>
#include <bit>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "base/process.hpp"
#include "base/wire.hpp"
#include "bootstrap/interfaces.hpp"

namespace shoal::detail {
namespace {

constexpr std::array<char, 8> root_info_magic = {'s', 'h', 'o', 'a', 'l', 'r', 'o', 'o'};
constexpr std::uint64_t format_version = 1;

struct RootInfoFields {
  std::array<char, 8> magic;
  std::uint64_t version;
  std::uint64_t checksum;  // Of all the bytes, with this field set to 0.
  std::uint64_t host;      // The maker's `host_id`.
  std::array<char, 32> token;
  std::array<Endpoint, max_server_addresses> addresses;  // The unused ones have port 0.
  std::uint8_t listens_on_request;
  std::array<char, 15> unused;
};

std::uint64_t checksum_of(RootInfoFields fields) {
  fields.checksum = 0;
  return Hash().add(bytes_in(fields)).value();
}

bool is_from_other_host(const RootInfoFields& fields) {
  const std::uint64_t here = host_id();
  return fields.host != here && fields.host != 0 && here != 0;
}

}  // namespace

RootInfo new_root_info() { return with_addresses(new_root_info_listening_on_request(), {}); }

RootInfo new_root_info_listening_on_request() {
  RootInfoFields fields{root_info_magic, format_version, 0, host_id(), {}, {}, 1, {}};
  fill_random(std::as_writable_bytes(std::span(fields.token)));
  fields.checksum = checksum_of(fields);
  return std::bit_cast<RootInfo>(fields);
}

RootInfo with_addresses(const RootInfo& info, const std::vector<Endpoint>& addresses) {
  auto fields = std::bit_cast<RootInfoFields>(info);
  std::copy_n(addresses.begin(), std::min(addresses.size(), fields.addresses.size()),
              fields.addresses.begin());
  fields.listens_on_request = 0;
  fields.checksum = checksum_of(fields);
  return std::bit_cast<RootInfo>(fields);
}

bool are_from_one_host(const std::vector<RootInfo>& infos) {
  const auto host_of = [](const RootInfo& info) {
    return std::bit_cast<RootInfoFields>(info).host;
  };
  return std::ranges::count(infos, host_of(infos[0]), host_of) == std::ssize(infos);
}

bool must_request_listening(const RootInfo& info) {
  const auto fields = std::bit_cast<RootInfoFields>(info);
  return is_from_other_host(fields) && fields.listens_on_request != 0;
}

std::string token_of(const RootInfo& info, std::string_view source) {
  const auto fields = std::bit_cast<RootInfoFields>(info);
  if (fields.magic != root_info_magic || fields.checksum != checksum_of(fields)) {
    fail(ErrorCode::invalid_argument,
         "init: {} is not valid. All {} bytes must reach every rank unchanged.", source,
         sizeof info);
  }
  if (fields.version != format_version) {
    fail(ErrorCode::mismatch, "init: {} has format {}, but this version of Shoal reads format {}.",
         source, fields.version, format_version);
  }
  if (is_from_other_host(fields) && fields.addresses[0].port == 0 &&
      fields.listens_on_request == 0) {
    fail(ErrorCode::unsupported,
         "init: {} was made in another host or network namespace, which has no outside address or "
         "has SHOAL_TRANSPORT=shm.",
         source);
  }
  return {fields.token.data(), fields.token.size()};
}

std::vector<Endpoint> remote_addresses_of(const RootInfo& info) {
  const auto fields = std::bit_cast<RootInfoFields>(info);
  if (!is_from_other_host(fields)) return {};
  return {fields.addresses.begin(), std::ranges::find(fields.addresses, 0, &Endpoint::port)};
}

}  // namespace shoal::detail
