// Sends and receives frames over a byte stream. Payloads go straight from the sender's buffer to
// the stream, and from there to where the receiver wants them.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "transport/net/backend.hpp"
#include "transport/net/frame.hpp"
#include "transport/net/piece_cursor.hpp"

namespace shoal::detail {

// Receives the frames that arrive on a `Source`.
template <class Source>
class FrameHandler {
 public:
  // Calls the source's `receive_into`, or else the payload is dropped. It closes the source if the
  // frame is not acceptable.
  virtual void on_header(Source& source, const Frame& frame) = 0;
  // The payload is complete.
  virtual void on_frame(Source& source, const Frame& frame) = 0;

 protected:
  ~FrameHandler() = default;
};

// For one thread at a time.
class FrameStream {
 public:
  // Up to this much is read along with a header, so that one read brings a small frame whole.
  static constexpr std::size_t read_ahead = 8192;

  FrameStream() = default;
  FrameStream(const FrameStream&) = delete;
  FrameStream& operator=(const FrameStream&) = delete;

  // Until `start`, frames are only queued, and another stream may be attached in this one's place.
  void attach(std::unique_ptr<ByteStream> stream) { stream_ = std::move(stream); }
  void start();
  // Null after `release` or `reset`.
  ByteStream* stream() const { return stream_.get(); }
  void release() { stream_.reset(); }
  void reset();
  bool is_open() const { return stream_ && stream_->state == StreamState::open; }
  bool is_started() const { return started_; }
  bool is_ready() const { return started_ && is_open(); }
  void close() const {
    if (stream_) stream_->state = StreamState::invalid;
  }

  // Never blocks or refuses: what the stream does not take at once joins a backlog. That is a copy,
  // unless the pieces are stable: then they are read until they are flushed or `copy_backlog`.
  void send(const Frame& frame, std::span<const iovec> pieces, bool is_stable);
  void send(const Frame& frame, const void* payload = nullptr);
  void copy_backlog();
  bool has_backlog() const { return uncopied_.bytes() != 0 || !backlog_.empty(); }
  // The total bytes given to `send`, and the total that the stream has taken.
  std::uint64_t queued() const {
    return flushed_ + uncopied_.bytes() + backlog_.size() - backlog_start_;
  }
  std::uint64_t flushed() const { return flushed_; }

  // Both return whether anything moved.
  bool flush();
  bool receive(FrameHandler<FrameStream>& handler);

  // The next five concern the frame whose payload is arriving.
  const Frame& arriving() const { return frame_; }
  // Says where the whole payload goes. What has arrived already is copied there from `so_far`.
  void receive_into(std::span<const iovec> pieces, const std::byte* so_far = nullptr);
  void receive_into(void* payload);
  void drop_payload() { missing_.clear(); }
  // Leaves the rest in the stream for this many calls of `receive`.
  void hold(int calls) { held_calls_ = calls; }

  // The payload bytes copied since the last call.
  std::uint64_t take_copied_bytes() { return std::exchange(copied_bytes_, 0); }

 private:
  void append_to_backlog(std::span<const iovec> pieces);
  bool read_once(bool& may_have_more);
  void parse(FrameHandler<FrameStream>& handler);

  std::unique_ptr<ByteStream> stream_;
  bool started_ = false;
  std::uint64_t copied_bytes_ = 0;

  // The backlog is what remains of one frame in its sender's memory, and then the copies.
  Frame uncopied_header_{};
  PieceCursor uncopied_;
  std::vector<std::byte> backlog_;
  std::size_t backlog_start_ = 0;
  std::uint64_t flushed_ = 0;

  std::array<std::byte, read_ahead> buffer_;
  std::size_t buffered_ = 0;
  bool in_payload_ = false;
  Frame frame_{};
  std::size_t arrived_ = 0;
  PieceCursor missing_;  // Empty if the payload is being dropped.
  int held_calls_ = 0;
};

}  // namespace shoal::detail
