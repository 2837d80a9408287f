// Sends and receives frames over a byte stream. Payloads go straight from the sender's buffer to
// the stream, and from there to where the receiver wants them.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "transport/net/backend.hpp"
#include "transport/net/frame.hpp"

namespace shoal::detail {

// Receives the frames that arrive on a `Source`.
template <class Source>
class FrameHandler {
 public:
  // Returns where the payload goes, or closes the source if the frame is not acceptable.
  virtual std::byte* on_header(Source& source, const Frame& frame) = 0;
  // The payload is complete.
  virtual void on_frame(Source& source, const Frame& frame) = 0;

 protected:
  ~FrameHandler() = default;
};

// For one thread at a time.
class FrameStream {
 public:
  FrameStream() = default;
  FrameStream(const FrameStream&) = delete;
  FrameStream& operator=(const FrameStream&) = delete;

  // Until `start`, frames are only queued, and another stream may be attached in this one's place.
  void attach(std::unique_ptr<ByteStream> stream);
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

  // Never blocks or refuses: what the stream does not take at once is copied to a backlog.
  // `pieces[0]` is reserved for the header.
  void send(const Frame& frame, std::span<iovec> pieces);
  void send(const Frame& frame, const void* payload = nullptr);
  bool has_backlog() const { return !backlog_.empty(); }
  // The total bytes given to `send`, and the total that the stream has taken.
  std::uint64_t queued() const { return flushed_ + backlog_.size() - backlog_start_; }
  std::uint64_t flushed() const { return flushed_; }
  // Whether the first `bytes` given to `send` will arrive even if this process ends now.
  bool has_handed_over(std::uint64_t bytes) const {
    return flushed_ >= bytes && (!stream_ || flushed_ - stream_->at_risk() >= bytes);
  }

  // Both return whether anything moved.
  bool flush();
  bool receive(FrameHandler<FrameStream>& handler);

 private:
  void parse(FrameHandler<FrameStream>& handler);

  std::unique_ptr<ByteStream> stream_;
  bool started_ = false;
  std::vector<std::byte> backlog_;
  std::size_t backlog_start_ = 0;
  std::uint64_t flushed_ = 0;

  // Lets one read bring a small frame whole.
  std::array<std::byte, 8192> buffer_;
  std::size_t buffered_ = 0;
  bool in_payload_ = false;
  Frame frame_{};
  std::span<std::byte> missing_;
};

}  // namespace shoal::detail
