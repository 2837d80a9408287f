#include "transport/net/frame_stream.hpp"

#include <algorithm>
#include <cstring>

namespace shoal::detail {

void FrameStream::start() {
  started_ = true;
  stream_->watch_writable(has_backlog());
}

void FrameStream::reset() {
  if (stream_) stream_->reset_on_close();
  stream_.reset();
}

void FrameStream::append_to_backlog(std::span<const iovec> pieces) {
  for (const iovec& piece : pieces) {
    const auto* bytes = static_cast<const std::byte*>(piece.iov_base);
    backlog_.insert(backlog_.end(), bytes, bytes + piece.iov_len);
  }
}

void FrameStream::send(const Frame& frame, std::span<const iovec> pieces, bool is_stable) try {
  if (started_ && !is_open()) return;
  if (has_backlog()) {
    append_to_backlog(std::array{iovec{const_cast<Frame*>(&frame), sizeof frame}});
    append_to_backlog(pieces);
    if (frame.kind == Frame::Kind::data) copied_bytes_ += frame.bytes;
    return;
  }
  uncopied_header_ = frame;
  uncopied_.clear();
  uncopied_.append(&uncopied_header_, sizeof frame);
  uncopied_.append(pieces);
  const std::size_t written = started_ ? stream_->write(uncopied_.rest()) : 0;
  flushed_ += written;
  uncopied_.advance(written);
  if (!has_backlog()) return;
  if (!is_stable) copy_backlog();
  if (started_ && is_open()) stream_->watch_writable(true);
} catch (...) {
  // Part of the frame is lost, so nothing may follow it.
  uncopied_.clear();
  close();
  throw;
}

void FrameStream::send(const Frame& frame, const void* payload) {
  send(frame, std::array{iovec{const_cast<void*>(payload), frame.bytes}}, false);
}

void FrameStream::copy_backlog() try {
  if (uncopied_.bytes() == 0) return;
  if (uncopied_header_.kind == Frame::Kind::data)
    copied_bytes_ += std::min<std::size_t>(uncopied_.bytes(), uncopied_header_.bytes);
  const std::size_t later = backlog_.size();
  append_to_backlog(uncopied_.rest());
  std::rotate(backlog_.data(), backlog_.data() + later, backlog_.data() + backlog_.size());
  uncopied_.clear();
} catch (...) {
  uncopied_.clear();
  close();
  throw;
}

bool FrameStream::flush() {
  if (!has_backlog() || !is_open()) return false;
  std::size_t written = 0;
  if (uncopied_.bytes() != 0) {
    uncopied_.advance(written = stream_->write(uncopied_.rest()));
  } else {
    const iovec rest{&backlog_[backlog_start_], backlog_.size() - backlog_start_};
    backlog_start_ += written = stream_->write({&rest, 1});
    if (backlog_start_ == backlog_.size()) {
      backlog_.clear();
      backlog_start_ = 0;
    }
  }
  flushed_ += written;
  if (!has_backlog()) stream_->watch_writable(false);
  return written != 0;
}

void FrameStream::receive_into(std::span<const iovec> pieces, const std::byte* so_far) {
  missing_.clear();
  missing_.append(pieces);
  missing_.advance(arrived_, so_far);
  copied_bytes_ += arrived_;
}

void FrameStream::receive_into(void* payload) {
  receive_into(std::array{iovec{payload, frame_.bytes}});
}

// False if nothing came.
bool FrameStream::read_once(bool& may_have_more) {
  const std::size_t wanted = missing_.bytes();
  // A large payload is probably followed by another, which should not begin in the buffer.
  const bool only_header = wanted != 0 && frame_.bytes > read_ahead;
  const std::size_t room = only_header ? sizeof(Frame) : buffer_.size() - buffered_;
  missing_.append(buffer_.data() + buffered_, room);
  const std::size_t bytes = stream_->read(missing_.rest());
  missing_.remove_last();
  const std::size_t direct = std::min(bytes, wanted);
  missing_.advance(direct);
  arrived_ += direct;
  buffered_ += bytes - direct;
  // A payload that this read completes should be used while it is in cache.
  may_have_more = wanted == 0 && bytes == room;
  return bytes != 0;
}

bool FrameStream::receive(FrameHandler<FrameStream>& handler) {
  bool moved = false;
  bool may_have_more = true;
  // Only a few reads, so that one busy peer cannot keep the others waiting.
  for (int attempt = 0; is_open(); ++attempt) {
    // No event would announce what the stream has buffered.
    if (!stream_->has_buffered_input()) {
      if (!may_have_more || attempt >= 4) break;
      if (held_calls_ > 0) {
        --held_calls_;
        break;
      }
    }
    if (!read_once(may_have_more)) break;
    moved = true;
    parse(handler);
  }
  return moved;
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
      arrived_ = 0;
      missing_.clear();
      handler.on_header(*this, frame_);
      if (!is_open()) return;
      in_payload_ = true;
    }
    const std::size_t bytes = std::min(rest.size(), frame_.bytes - arrived_);
    if (missing_.bytes() != 0) {
      missing_.advance(bytes, rest.data());
      if (frame_.kind == Frame::Kind::data) copied_bytes_ += bytes;
    }
    rest = rest.subspan(bytes);
    arrived_ += bytes;
    if (arrived_ != frame_.bytes) break;
    in_payload_ = false;
    held_calls_ = 0;
    handler.on_frame(*this, frame_);
  }
  std::memmove(buffer_.data(), rest.data(), rest.size());
  buffered_ = rest.size();
}

}  // namespace shoal::detail
