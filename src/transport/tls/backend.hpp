// Encrypts another backend's streams with TLS 1.3, under a key that both ends hold already.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/authentication.hpp"
#include "transport/net/backend.hpp"
#include "transport/net/handshake.hpp"

namespace shoal::detail {

struct TlsSetup {
  Mac key;
  // Each end's first message goes in clear, since a close notice and a "no descriptor" reply cannot
  // wait for a round trip. The proofs that follow cover both messages and travel inside TLS, so no
  // connection can be passed off as one between other ranks.
  std::size_t dialer_clear_bytes = sizeof(Hello);
  std::size_t acceptor_clear_bytes = sizeof(Reply);
  // RFC 8446 (5.5) allows AES-GCM 2^24.5 records under one key, and OpenSSL does not count them.
  std::uint64_t records_per_key = std::uint64_t{1} << 22;
};

// Throws unless OpenSSL can be loaded.
void load_tls();

// The caller of a stream's `write` must offer again whatever was not taken, at any address. Streams
// must not outlive the backend.
std::unique_ptr<NetBackend> make_tls_backend(std::unique_ptr<NetBackend> inner,
                                             const TlsSetup& setup);

}  // namespace shoal::detail
