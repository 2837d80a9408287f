#include "transport/tls/session.hpp"

#include <sys/auxv.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "base/fail.hpp"

namespace shoal::detail::tls {
namespace {

constexpr std::string_view key_identity = "shoal";

// Both suites hash with SHA-256, which is what OpenSSL ties a key from a callback to.
const char* cipher_suites() {
#if defined(__x86_64__)
  const bool has_aes = __builtin_cpu_supports("aes");
#else
  const bool has_aes = (getauxval(AT_HWCAP) & HWCAP_AES) != 0;
#endif
  return has_aes ? "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256"
                 : "TLS_CHACHA20_POLY1305_SHA256:TLS_AES_128_GCM_SHA256";
}

}  // namespace

SessionContext::SessionContext(const TlsSetup& setup) : setup(setup) {
  std::array<char, 256> reason{"the process is exiting"};
  if (const LibraryUse use; use) {
    const bool is_ready = configure();
    if (!is_ready) library_.error_string(library_.first_error(), reason.data(), reason.size());
    library_.clear_errors();
    if (is_ready) return;
    destroy();
  }
  fail(ErrorCode::system, "SHOAL_ENCRYPT=1: OpenSSL cannot set up TLS 1.3: {}.", reason.data());
}

SessionContext::~SessionContext() {
  if (const LibraryUse use; use) destroy();
}

void SessionContext::destroy() {
  library_.context_free(context_);
  library_.method_free(bio_method_);
}

// It sets all that matters, since the system's openssl.cnf may have changed the defaults.
bool SessionContext::configure() {
  bio_method_ = library_.method_new(BIO_TYPE_SOURCE_SINK, "shoal");
  context_ = library_.context_new(library_.tls_method());
  if (bio_method_ == nullptr || context_ == nullptr) return false;
  library_.method_set_read(bio_method_, Session::on_read);
  library_.method_set_write(bio_method_, Session::on_write);
  library_.method_set_ctrl(bio_method_, [](BIO*, int command, long, void*) -> long {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  });
  library_.set_client_key(context_, [](SSL* ssl, const char*, char* identity, unsigned room,
                                       unsigned char* key, unsigned key_room) {
    identity[key_identity.copy(identity, room - 1)] = '\0';
    return Session::copy_key(ssl, key, key_room);
  });
  library_.set_server_key(context_, [](SSL* ssl, const char*, unsigned char* key, unsigned room) {
    return Session::copy_key(ssl, key, room);
  });
  library_.clear_options(context_, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  // ChaCha20 is chosen if either end puts it first.
  library_.set_options(context_, SSL_OP_CIPHER_SERVER_PREFERENCE | SSL_OP_PRIORITIZE_CHACHA);
  const auto set = [&](int what, long value) {
    return library_.context_ctrl(context_, what, value, nullptr);
  };
  set(SSL_CTRL_MODE, SSL_MODE_AUTO_RETRY | SSL_MODE_RELEASE_BUFFERS);
  set(SSL_CTRL_SET_SESS_CACHE_MODE, SSL_SESS_CACHE_OFF);
  return set(SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION) == 1 &&
         set(SSL_CTRL_SET_MAX_PROTO_VERSION, TLS1_3_VERSION) == 1 &&
         library_.set_num_tickets(context_, 0) == 1 && library_.set_padding(context_, 0) == 1 &&
         library_.set_ciphersuites(context_, cipher_suites()) == 1;
}

Session::~Session() {
  if (const LibraryUse use; use) library_.ssl_free(ssl_);
}

Session& Session::of(BIO* bio) { return *static_cast<Session*>(OpenSsl::get().bio_get_data(bio)); }

int Session::on_read(BIO* bio, char* data, int room) {
  Session& self = of(bio);
  constexpr int retry = BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY;
  const std::span<const std::byte> input = self.input_.contents();
  self.lacks_input_ = input.empty();
  (self.lacks_input_ ? self.library_.bio_set_flags : self.library_.bio_clear_flags)(bio, retry);
  if (self.lacks_input_) return -1;
  const std::size_t bytes = std::min<std::size_t>(room, input.size());
  std::memcpy(data, input.data(), bytes);
  self.input_.consume(bytes);
  return static_cast<int>(bytes);
}

int Session::on_write(BIO* bio, const char* data, int bytes) {
  Session& self = of(bio);
  if (!self.may_write_) return bytes;
  const std::span<std::byte> room = self.output_.room();
  if (std::ssize(room) < bytes) return -1;
  std::memcpy(room.data(), data, bytes);
  self.output_.grow(bytes);
  return bytes;
}

unsigned Session::copy_key(SSL* ssl, unsigned char* key, unsigned room) {
  const Mac& shared = of(OpenSsl::get().get_bio(ssl)).context_.setup.key;
  if (room < shared.size()) return 0;
  std::memcpy(key, shared.data(), shared.size());
  return shared.size();
}

bool Session::can_go_on(const LibraryUse& use) {
  if (!use) fault_ = Fault::other;
  lacks_input_ = false;
  return fault_ == Fault::none;
}

void Session::set_fault(Fault fault) {
  fault_ = fault;
  library_.clear_errors();
}

bool Session::create() {
  ssl_ = library_.ssl_new(context_.context_);
  BIO* const bio = ssl_ != nullptr ? library_.bio_new(context_.bio_method_) : nullptr;
  if (bio == nullptr) return false;
  library_.bio_set_data(bio, this);
  library_.set_bio(ssl_, bio, bio);
  return true;
}

void Session::advance_handshake() {
  const LibraryUse use;
  if (!can_go_on(use)) return;
  if (ssl_ == nullptr && !create()) return set_fault(Fault::other);
  may_write_ = true;
  const bool is_done = (side_ == Side::dialer ? library_.connect : library_.accept)(ssl_) == 1;
  // A server that lacks the key could otherwise get by with any certificate.
  is_established_ = is_done && library_.has_used_shared_key(ssl_) == 1;
  if (!is_established_ && (is_done || !lacks_input_)) return set_fault(Fault::other);
  library_.clear_errors();
}

void Session::encrypt(std::span<const std::byte> plaintext) {
  const LibraryUse use;
  if (!can_go_on(use)) return;
  may_write_ = true;
  if (records_under_key_ == context_.setup.records_per_key) {
    // The peer is not asked to update its own key, so it writes nothing in reply.
    if (library_.key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) != 1)
      return set_fault(Fault::other);
    records_under_key_ = 0;
  }
  ++records_under_key_;
  std::size_t written = 0;
  if (library_.write(ssl_, plaintext.data(), plaintext.size(), &written) != 1)
    set_fault(Fault::other);
}

std::size_t Session::decrypt(std::span<std::byte> plaintext) {
  const LibraryUse use;
  if (!can_go_on(use)) return 0;
  may_write_ = false;
  std::size_t bytes = 0;
  const bool has_read = library_.read(ssl_, plaintext.data(), plaintext.size(), &bytes) == 1;
  if (!has_read && !lacks_input_) {
    const bool lacks_memory = ERR_GET_REASON(library_.first_error()) == ERR_R_MALLOC_FAILURE;
    set_fault(lacks_memory ? Fault::other : Fault::bad_record);
  }
  has_plaintext_ = has_read && bytes == plaintext.size() && library_.pending(ssl_) != 0;
  return has_read ? bytes : 0;
}

}  // namespace shoal::detail::tls
