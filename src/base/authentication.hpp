// Primitives for challenge-response authentication, from libsodium. A peer proves that it holds a
// secret, without sending it, by returning a keyed hash (MAC) of the other side's fresh nonce.
#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <string_view>

namespace shoal::detail {

using Nonce = std::array<std::byte, 32>;
using Mac = std::array<std::byte, 32>;

Nonce make_nonce();

// HMAC-SHA-256 of `parts`, each prefixed by its length so that no two lists give the same input.
// Begin the list with a label for the MAC's purpose, or it could be replayed for another one.
Mac mac_of(std::string_view secret, std::initializer_list<std::string_view> parts);

// Compares in constant time.
bool same_mac(const Mac& a, const Mac& b);

}  // namespace shoal::detail
