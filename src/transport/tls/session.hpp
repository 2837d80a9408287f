// One end of a TLS connection, as OpenSSL runs it. It works on buffers, and touches no socket.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/tls/backend.hpp"
#include "transport/tls/library.hpp"
#include "transport/tls/record_buffer.hpp"

namespace shoal::detail::tls {

enum class Side : std::uint8_t { dialer, acceptor };

// What a rank's sessions share: TLS 1.3 with a pre-shared key and (EC)DHE, and with no certificates
// or tickets. For any thread.
class SessionContext {
 public:
  explicit SessionContext(const TlsSetup& setup);
  SessionContext(const SessionContext&) = delete;
  SessionContext& operator=(const SessionContext&) = delete;
  ~SessionContext();

  const TlsSetup setup;

 private:
  friend class Session;

  bool configure();
  void destroy();

  const OpenSsl& library_ = OpenSsl::get();
  BIO_METHOD* bio_method_ = nullptr;
  SSL_CTX* context_ = nullptr;
};

// After the handshake, only `encrypt` adds to the output: there are no alerts and no close_notify,
// since the peer may have output in flight (net/peer_connection.hpp). No call throws, or leaves an
// error in the thread's OpenSSL queue.
class Session {
 public:
  static constexpr std::size_t max_record = 16384;
  static constexpr std::size_t record_overhead = 22;

  enum class Fault : std::uint8_t {
    none,
    bad_record,  // Input after the handshake was not what the peer had sent.
    other,
  };

  Session(const SessionContext& context, Side side, RecordBuffer& input, RecordBuffer& output)
      : context_(context), side_(side), input_(input), output_(output) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // It is final.
  Fault fault() const { return fault_; }
  bool is_established() const { return is_established_; }
  // Whether the rest of a record is decrypted and unread.
  bool has_plaintext() const { return has_plaintext_; }

  // Goes as far as the input allows. This and `encrypt` need room in the output.
  void advance_handshake();
  // Makes one record.
  void encrypt(std::span<const std::byte> plaintext);
  // Returns bytes of one record, once all of it has been verified. 0 means a fault or no input.
  std::size_t decrypt(std::span<std::byte> plaintext);

 private:
  friend class SessionContext;

  bool can_go_on(const LibraryUse& use);
  bool create();
  void set_fault(Fault fault);

  // OpenSSL's callbacks.
  static Session& of(BIO* bio);
  static int on_read(BIO* bio, char* data, int room);
  static int on_write(BIO* bio, const char* data, int bytes);
  static unsigned copy_key(SSL* ssl, unsigned char* key, unsigned room);

  const SessionContext& context_;
  const OpenSsl& library_ = context_.library_;
  Side side_;
  RecordBuffer& input_;
  RecordBuffer& output_;
  SSL* ssl_ = nullptr;
  std::uint64_t records_under_key_ = 0;
  Fault fault_ = Fault::none;
  bool is_established_ = false;
  bool has_plaintext_ = false;
  bool may_write_ = false;
  // SSL_get_error would not do: it is misled by errors that the program has left in the queue.
  bool lacks_input_ = false;
};

}  // namespace shoal::detail::tls
