// The part of a scattered payload that has yet to be read or written.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

namespace shoal::detail {

// It keeps its memory, so that reusing it allocates nothing.
class PieceCursor {
 public:
  std::size_t bytes() const { return bytes_; }
  std::span<const iovec> rest() const { return std::span(pieces_).subspan(first_); }

  void clear() {
    pieces_.clear();
    first_ = bytes_ = 0;
  }
  void append(const void* data, std::size_t bytes) {
    if (bytes != 0) pieces_.push_back({const_cast<void*>(data), bytes});
    bytes_ += bytes;
  }
  void append(std::span<const iovec> pieces) {
    for (const iovec& piece : pieces) append(piece.iov_base, piece.iov_len);
  }
  // Undoes an `append` of one piece that is not empty.
  void remove_last() {
    bytes_ -= pieces_.back().iov_len;
    pieces_.pop_back();
  }

  // Moves past `bytes`, which must remain. If `from` is given, it copies them from there first.
  void advance(std::size_t bytes, const std::byte* from = nullptr) {
    for (bytes_ -= bytes; bytes != 0;) {
      iovec& piece = pieces_[first_];
      const std::size_t length = std::min(bytes, piece.iov_len);
      if (from != nullptr) {
        std::memcpy(piece.iov_base, from, length);
        from += length;
      }
      piece = {static_cast<std::byte*>(piece.iov_base) + length, piece.iov_len - length};
      if (piece.iov_len == 0) ++first_;
      bytes -= length;
    }
  }

 private:
  std::vector<iovec> pieces_;
  std::size_t first_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace shoal::detail
