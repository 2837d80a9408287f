// Anonymous files in memory (memfd), and memory mappings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "support/descriptor.hpp"

namespace shoal::detail {

Descriptor duplicate(const Descriptor& file);
// Identifies a memory file or a socket, with the same value in every process.
std::uint64_t inode_of(const Descriptor& file);

// Makes a sparse memfd. It has no path, so it disappears with the last process that holds it.
Descriptor make_memory_file(const char* name, std::uint64_t bytes);

// Allocates the pages of a range of a memory file, and lengthens the file if needed. The range's
// contents may be lost. If a resource limit prevents it, throws an error that names the limit.
void commit_file(int file, std::uint64_t start, std::size_t bytes);

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;
std::size_t system_page_bytes();

// `unit` is a power of two.
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) & ~(unit - 1);
}

// Replaces whatever is mapped in the range by private zero pages. False on failure.
bool replace_pages(std::byte* start, std::size_t bytes, int protection);

// Owns a writable mapping, aligned to its size rounded down to a power of two, up to a huge page.
class Mapping {
 public:
  Mapping() = default;
  // A shared mapping of the file, which core dumps leave out.
  Mapping(int file, std::uint64_t offset, std::size_t bytes);
  // Private zero pages, which take memory once they are written.
  static Mapping anonymous(std::size_t bytes);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  std::size_t size() const { return bytes_; }

 private:
  Mapping(std::size_t bytes, int protection);

  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace shoal::detail
