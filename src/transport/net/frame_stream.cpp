#include "transport/net/frame_stream.hpp"

#include <algorithm>
#include <cstring>

namespace shoal::detail {

void FrameStream::attach(std::unique_ptr<ByteStream> stream) {
  stream_ = std::move(stream);
  stream_->owner = this;
}

void FrameStream::start() {
  started_ = true;
  stream_->authenticated();
  stream_->watch_writable(has_backlog());
}

void FrameStream::reset() {
  if (stream_) stream_->reset_on_close();
  stream_.reset();
}

void FrameStream::send(const Frame& frame, std::span<iovec> pieces) {
  if (started_ && !is_open()) return;
  pieces[0] = {const_cast<Frame*>(&frame), sizeof frame};
  std::size_t written = has_backlog() || !started_ ? 0 : stream_->write(pieces);
  flushed_ += written;
  for (const iovec& piece : pieces) {
    const std::size_t skipped = std::min(written, piece.iov_len);
    written -= skipped;
    const auto* bytes = static_cast<const std::byte*>(piece.iov_base);
    if (skipped < piece.iov_len)
      backlog_.insert(backlog_.end(), bytes + skipped, bytes + piece.iov_len);
  }
  if (has_backlog() && started_) stream_->watch_writable(true);
}

void FrameStream::send(const Frame& frame, const void* payload) {
  std::array<iovec, 2> pieces{{{}, {const_cast<void*>(payload), frame.bytes}}};
  send(frame, pieces);
}

bool FrameStream::flush() {
  if (!has_backlog() || !is_open()) return false;
  const iovec rest{&backlog_[backlog_start_], backlog_.size() - backlog_start_};
  const std::size_t written = stream_->write({&rest, 1});
  flushed_ += written;
  backlog_start_ += written;
  if (backlog_start_ == backlog_.size()) {
    backlog_.clear();
    backlog_start_ = 0;
    stream_->watch_writable(false);
  }
  return written != 0;
}

bool FrameStream::receive(FrameHandler<FrameStream>& handler) {
  // Only a few reads, so that one busy peer cannot keep the others waiting.
  for (int attempt = 0; attempt < 4 && is_open(); ++attempt) {
    const std::array<iovec, 2> pieces{{{missing_.data(), missing_.size()},
                                       {buffer_.data() + buffered_, buffer_.size() - buffered_}}};
    const std::size_t bytes = stream_->read(std::span(pieces).last(missing_.empty() ? 1 : 2));
    if (bytes == 0) return attempt != 0;
    const std::size_t direct = std::min(bytes, missing_.size());
    missing_ = missing_.subspan(direct);
    buffered_ += bytes - direct;
    parse(handler);
    // Stop if the stream had no more, or a message is complete and should be used while in cache.
    if (missing_.empty() ? direct != 0 || bytes < pieces[1].iov_len : bytes < pieces[0].iov_len)
      break;
  }
  return true;
}

void FrameStream::parse(FrameHandler<FrameStream>& handler) {
  std::span rest(buffer_.data(), buffered_);
  while (is_open()) {
    if (!in_payload_) {
      if (rest.size() < sizeof(Frame)) break;
      const auto frame = Frame::decode(rest);
      if (!frame) return close();
      rest = rest.subspan(sizeof(Frame));
      frame_ = *frame;
      std::byte* payload = handler.on_header(*this, frame_);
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
    handler.on_frame(*this, frame_);
  }
  std::memmove(buffer_.data(), rest.data(), rest.size());
  buffered_ = rest.size();
}

}  // namespace shoal::detail
