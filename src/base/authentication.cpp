#include "base/authentication.hpp"

#include <sodium/crypto_auth_hmacsha256.h>
#include <sodium/crypto_verify_32.h>

#include <cstdint>

#include "base/process.hpp"

namespace shoal::detail {
namespace {

static_assert(sizeof(Mac) == crypto_auth_hmacsha256_BYTES);

const unsigned char* octets(const void* data) { return static_cast<const unsigned char*>(data); }

}  // namespace

Nonce make_nonce() {
  Nonce nonce;
  fill_random(nonce);
  return nonce;
}

// These work without `sodium_init`, which would abort the process if it found no entropy.
Mac mac_of(std::string_view secret, std::initializer_list<std::string_view> parts) {
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, octets(secret.data()), secret.size());
  for (const std::string_view part : parts) {
    const std::uint64_t length = part.size();
    crypto_auth_hmacsha256_update(&state, octets(&length), sizeof length);
    crypto_auth_hmacsha256_update(&state, octets(part.data()), part.size());
  }
  Mac mac;
  crypto_auth_hmacsha256_final(&state, reinterpret_cast<unsigned char*>(mac.data()));
  return mac;
}

bool same_mac(const Mac& a, const Mac& b) {
  return crypto_verify_32(octets(a.data()), octets(b.data())) == 0;
}

}  // namespace shoal::detail
