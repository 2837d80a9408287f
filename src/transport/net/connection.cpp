#include "transport/net/connection.hpp"

#include <algorithm>
#include <cstring>

namespace shoal::detail {

void Connection::attach(std::unique_ptr<Wire> wire) {
  wire_ = std::move(wire);
  wire_->owner = this;
}

void Connection::start() {
  started_ = true;
  wire_->authenticated();
  wire_->watch_room(has_backlog());
}

void Connection::reset() {
  if (wire_) wire_->reset_on_close();
  wire_.reset();
}

void Connection::send(const Frame& frame, std::span<iovec> pieces) {
  if (started_ && !is_open()) return;
  pieces[0] = {const_cast<Frame*>(&frame), sizeof frame};
  std::size_t written = has_backlog() || !started_ ? 0 : wire_->write(pieces);
  flushed_ += written;
  for (const iovec& piece : pieces) {
    const std::size_t skipped = std::min(written, piece.iov_len);
    written -= skipped;
    const auto* bytes = static_cast<const std::byte*>(piece.iov_base);
    if (skipped < piece.iov_len)
      backlog_.insert(backlog_.end(), bytes + skipped, bytes + piece.iov_len);
  }
  if (has_backlog() && started_) wire_->watch_room(true);
}

void Connection::send(const Frame& frame, const void* payload) {
  std::array<iovec, 2> pieces{{{}, {const_cast<void*>(payload), frame.bytes}}};
  send(frame, pieces);
}

bool Connection::flush() {
  if (!has_backlog() || !is_open()) return false;
  const iovec rest{&backlog_[backlog_start_], backlog_.size() - backlog_start_};
  const std::size_t written = wire_->write({&rest, 1});
  flushed_ += written;
  backlog_start_ += written;
  if (backlog_start_ == backlog_.size()) {
    backlog_.clear();
    backlog_start_ = 0;
    wire_->watch_room(false);
  }
  return written != 0;
}

bool Connection::receive(Listener& listener) {
  // A few reads, so that one busy peer cannot keep the others waiting.
  for (int turn = 0; turn < 4 && is_open(); ++turn) {
    const std::array<iovec, 2> pieces{{{missing_.data(), missing_.size()},
                                       {buffer_.data() + buffered_, buffer_.size() - buffered_}}};
    const std::size_t bytes = wire_->read(std::span(pieces).last(missing_.empty() ? 1 : 2));
    if (bytes == 0) return turn != 0;
    const std::size_t direct = std::min(bytes, missing_.size());
    missing_ = missing_.subspan(direct);
    buffered_ += bytes - direct;
    parse(listener);
    // The wire had no more, or a message is complete and should be used while it is in cache.
    if (missing_.empty() ? direct != 0 || bytes < pieces[1].iov_len : bytes < pieces[0].iov_len)
      break;
  }
  return true;
}

void Connection::parse(Listener& listener) {
  std::span rest(buffer_.data(), buffered_);
  while (is_open()) {
    if (!in_payload_) {
      if (rest.size() < sizeof(Frame)) break;
      const auto frame = Frame::decode(rest);
      if (!frame) return close();
      rest = rest.subspan(sizeof(Frame));
      frame_ = *frame;
      std::byte* payload = listener.begin(*this, frame_);
      if (!is_open()) return;
      missing_ = {payload, frame_.bytes};
      in_payload_ = true;
    }
    const std::size_t bytes = std::min(rest.size(), missing_.size());
    std::copy_n(rest.begin(), bytes, missing_.begin());
    rest = rest.subspan(bytes);
    missing_ = missing_.subspan(bytes);
    if (!missing_.empty()) break;
    in_payload_ = false;
    listener.end(*this, frame_);
  }
  std::memmove(buffer_.data(), rest.data(), rest.size());
  buffered_ = rest.size();
}

}  // namespace shoal::detail
