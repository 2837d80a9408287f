// Encrypted bytes on their way between OpenSSL and a socket.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <span>

#include "transport/net/recv_buffer.hpp"

namespace shoal::detail::tls {

// It has memory only from `acquire` until it is empty again, so that idle connections hold none.
class RecordBuffer {
 public:
  static constexpr std::size_t capacity = std::size_t{256} << 10;

  explicit RecordBuffer(RecvBufferPool& pool) : pool_(pool) {}

  void acquire() {
    if (!memory_) memory_ = pool_.take(capacity);
  }
  void release_if_empty() noexcept try {
    if (memory_ && empty()) pool_.give_back(std::move(memory_));
  } catch (const std::bad_alloc&) {
    // The memory has been freed instead.
  }

  bool empty() const { return end_ == 0; }
  std::span<std::byte> contents() const { return all().subspan(begin_, end_ - begin_); }
  std::span<std::byte> room() const { return all().subspan(end_); }
  void grow(std::size_t bytes) { end_ += bytes; }
  void consume(std::size_t bytes) {
    begin_ += bytes;
    if (begin_ == end_) begin_ = end_ = 0;
  }

 private:
  std::span<std::byte> all() const {
    return memory_ ? std::span(memory_->space(), capacity) : std::span<std::byte>();
  }

  RecvBufferPool& pool_;
  std::unique_ptr<RecvBuffer> memory_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace shoal::detail::tls
