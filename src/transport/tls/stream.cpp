#include "transport/tls/stream.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace shoal::detail::tls {
namespace {

constexpr std::size_t max_record = Session::max_record;
constexpr std::size_t max_encrypted_record = max_record + Session::record_overhead;
// Enough to make a system call cheap, and little enough that the peer decrypts one batch while the
// next is encrypted.
constexpr std::size_t batch_bytes = 8 * max_record;
static_assert(batch_bytes + 2 * max_encrypted_record <= RecordBuffer::capacity);

iovec start_of(std::span<const iovec> pieces, std::size_t most) {
  const auto first = std::ranges::find_if(pieces, &iovec::iov_len);
  return first == pieces.end() ? iovec{} : iovec{first->iov_base, std::min(first->iov_len, most)};
}

std::span<std::byte> span_of(const iovec& piece) {
  return {static_cast<std::byte*>(piece.iov_base), piece.iov_len};
}

void gather(std::span<const iovec> pieces, std::span<std::byte> into) {
  for (auto piece = pieces.begin(); !into.empty(); ++piece) {
    const std::size_t bytes = std::min(piece->iov_len, into.size());
    std::memcpy(into.data(), piece->iov_base, bytes);
    into = into.subspan(bytes);
  }
}

}  // namespace

Stream::Stream(std::unique_ptr<ByteStream> inner, Side side, const SessionContext& context,
               RecvBufferPool& pool)
    : inner_(std::move(inner)),
      side_(side),
      clear_output_(context.setup.dialer_clear_bytes),
      clear_input_(context.setup.acceptor_clear_bytes),
      input_(pool),
      output_(pool),
      session_(context, side, input_, output_) {
  if (side == Side::acceptor) std::swap(clear_output_, clear_input_);
}

void Stream::update_state() {
  if (state != StreamState::open) return;
  switch (session_.fault()) {
    case Session::Fault::none: state = inner_->state; break;
    case Session::Fault::bad_record: state = StreamState::altered; break;
    case Session::Fault::other: state = StreamState::invalid; break;
  }
}

// The input must be empty. False if nothing came.
bool Stream::fill_input(std::size_t most) {
  input_.acquire();
  const iovec room{input_.room().data(), std::min(most, input_.room().size())};
  input_.grow(inner_->read({&room, 1}));
  return !input_.empty();
}

// True if the output is now empty.
bool Stream::flush_output() {
  if (output_.empty()) return true;
  const iovec rest{output_.contents().data(), output_.contents().size()};
  const std::size_t bytes = inner_->write({&rest, 1});
  output_.consume(bytes);
  batch_written_ = output_.empty() ? 0 : batch_written_ + bytes;
  return output_.empty();
}

bool Stream::advance_handshake() {
  if (!session_.is_established() && !has_fault()) {
    // An acceptor spends nothing on a dialer that stays silent.
    if (fill_input(max_encrypted_record) || side_ == Side::dialer) {
      output_.acquire();
      session_.advance_handshake();
    }
    input_.release_if_empty();
  }
  if (has_fault()) return false;
  is_ready_ = flush_output() && session_.is_established();
  output_.release_if_empty();
  watch_writable(wants_writable_);
  return is_ready_;
}

// A handshake that waits for the peer must not keep the caller's thread awake.
void Stream::watch_writable(bool wanted) {
  wants_writable_ = wanted;
  inner_->watch_writable(is_ready_ || clear_output_ != 0 ? wanted : !output_.empty());
}

std::size_t Stream::write(std::span<const iovec> pieces) {
  if (clear_output_ != 0) {
    const iovec start = start_of(pieces, clear_output_);
    const std::size_t bytes = inner_->write({&start, 1});
    clear_output_ -= bytes;
    return bytes;
  }
  if (!is_ready_ && (clear_input_ != 0 || !advance_handshake())) return 0;
  const std::size_t bytes = write_records(pieces);
  output_.release_if_empty();
  return bytes;
}

std::size_t Stream::write_records(std::span<const iovec> pieces) {
  unencrypted_.clear();
  unencrypted_.append(pieces);
  unencrypted_.advance(batch_plaintext_);
  output_.acquire();
  std::size_t taken = 0;
  while (!has_fault() && flush_output()) {
    taken += std::exchange(batch_plaintext_, 0);
    if (unencrypted_.bytes() == 0) break;
    encrypt_batch();
  }
  return taken;
}

void Stream::encrypt_batch() {
  // A short rest is not worth a system call of its own.
  const std::size_t all = unencrypted_.bytes();
  batch_plaintext_ = all <= batch_bytes + max_record ? all : batch_bytes;
  std::array<std::byte, max_record> gathered;
  for (std::size_t left = batch_plaintext_; left != 0;) {
    const std::size_t bytes = std::min(left, max_record);
    std::span<std::byte> record = span_of(unencrypted_.rest().front());
    if (record.size() < bytes) {
      record = gathered;
      gather(unencrypted_.rest(), record.first(bytes));
    }
    session_.encrypt(record.first(bytes));
    unencrypted_.advance(bytes);
    left -= bytes;
  }
}

std::size_t Stream::read(std::span<const iovec> pieces) {
  std::size_t bytes = 0;
  if (clear_input_ != 0) {
    const iovec start = start_of(pieces, clear_input_);
    clear_input_ -= bytes = inner_->read({&start, 1});
  } else if (is_ready_ || advance_handshake()) {
    bytes = read_records(pieces);
    input_.release_if_empty();
  }
  if (bytes == 0) update_state();
  return bytes;
}

std::size_t Stream::read_records(std::span<const iovec> pieces) {
  std::size_t wanted = 0;
  for (const iovec& piece : pieces) wanted += piece.iov_len;
  std::size_t done = 0;
  bool may_have_more = true;
  for (const iovec& piece : pieces) {
    for (std::span<std::byte> room = span_of(piece); !room.empty();) {
      if (has_fault()) return done;
      if (!has_buffered_input()) {
        // Little is read ahead: the next payload should wait in the socket for its destination.
        const std::size_t records = std::min(wanted - done, batch_bytes) / max_record + 1;
        const std::size_t most = records * max_encrypted_record;
        if (!may_have_more || !fill_input(most)) return done;
        may_have_more = input_.contents().size() == most;
      }
      const std::size_t bytes = session_.decrypt(room);
      room = room.subspan(bytes);
      done += bytes;
    }
  }
  return done;
}

// A fault counts, since only the next `read` reports it.
bool Stream::has_buffered_input() const {
  return !input_.empty() || session_.has_plaintext() || has_fault();
}

std::uint64_t Stream::unacknowledged() {
  const std::uint64_t bytes = inner_->unacknowledged();
  return bytes - std::min<std::uint64_t>(bytes, batch_written_);
}

// Once OpenSSL has cleaned up, streams fail because the process is ending, which peers infer from a
// close in order.
void Stream::reset_on_close() {
  if (!OpenSsl::has_cleaned_up()) inner_->reset_on_close();
}

void Stream::check_keepalive(Clock::time_point now) {
  inner_->check_keepalive(now);
  update_state();
}

}  // namespace shoal::detail::tls
