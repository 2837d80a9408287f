// A byte stream that runs TLS over another, with many records to a system call.
#pragma once

#include <memory>

#include "transport/net/backend.hpp"
#include "transport/net/piece_cursor.hpp"
#include "transport/tls/session.hpp"

namespace shoal::detail::tls {

// Once the bytes in clear have passed, `read` and `write` both advance the handshake, and move
// nothing else until it has ended.
class Stream final : public ByteStream {
 public:
  Stream(std::unique_ptr<ByteStream> inner, Side side, const SessionContext& context,
         RecvBufferPool& pool);

  void report_as(StreamTag tag) override { inner_->report_as(tag); }
  std::size_t write(std::span<const iovec> pieces) override;
  std::size_t read(std::span<const iovec> pieces) override;
  bool has_buffered_input() const override;
  void watch_writable(bool wanted) override;
  std::uint64_t unacknowledged() override;
  void reset_on_close() override;
  void expect_end() override { inner_->expect_end(); }
  void check_keepalive(Clock::time_point now) override;

 private:
  bool has_fault() const { return session_.fault() != Session::Fault::none; }
  void update_state();
  bool advance_handshake();
  bool fill_input(std::size_t most);
  bool flush_output();
  void encrypt_batch();
  std::size_t write_records(std::span<const iovec> pieces);
  std::size_t read_records(std::span<const iovec> pieces);

  std::unique_ptr<ByteStream> inner_;
  Side side_;
  // The bytes that have yet to pass in clear.
  std::size_t clear_output_;
  std::size_t clear_input_;
  RecordBuffer input_;
  RecordBuffer output_;
  Session session_;
  bool is_ready_ = false;  // The handshake has ended, and its output has left.
  bool wants_writable_ = false;

  PieceCursor unencrypted_;
  // `output_` holds one batch of records. Its plaintext counts as taken only once the inner stream
  // has all of it, so until then the caller offers that plaintext again.
  std::size_t batch_plaintext_ = 0;
  std::size_t batch_written_ = 0;  // Encrypted bytes.
};

}  // namespace shoal::detail::tls
