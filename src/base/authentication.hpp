// Proves that a peer holds a secret without sending it: each side answers the other's fresh nonce
// with a keyed hash. The primitives are libsodium's.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <string_view>

namespace shoal::detail {

using Nonce = std::array<std::byte, 32>;
using Mac = std::array<std::byte, 32>;

Nonce make_nonce();

// HMAC-SHA-256 of `parts`, each with its length, so that no two lists give the same input. Begin
// the list with a word that says who proves what, or a proof could be replayed for another purpose.
Mac mac_of(std::string_view secret, std::initializer_list<std::string_view> parts);

// Takes the same time wherever the two differ.
bool same_mac(const Mac& a, const Mac& b);

// The bytes of a value that has no padding, as a secret or a part for `mac_of`.
template <class T>
std::string_view bytes_in(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace shoal::detail
