// Files in memory, and mappings of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "support/descriptor.hpp"

namespace shoal::detail {

Descriptor duplicate(const Descriptor& file);
// It tells memory files apart, in any process.
std::uint64_t inode_of(const Descriptor& file);

// A sparse file in memory. It has no path, so it is gone with the last process that holds it.
Descriptor make_memory_file(const char* name, std::uint64_t bytes);

// Gives a range of such a file its memory, and lengthens the file if need be. The range's bytes may
// be lost. Throws an error that names the limit if one is in the way.
void commit_file(int file, std::uint64_t start, std::size_t bytes);

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;
std::size_t system_page_bytes();

// `unit` is a power of two.
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) & ~(unit - 1);
}

// Puts private zeros with that protection in the place of whatever is mapped there.
bool replace_pages(std::byte* start, std::size_t bytes, int protection);

// A writable mapping. It is aligned to the largest power of two that it holds, up to a huge page.
class Mapping {
 public:
  Mapping() = default;
  // Shared, and left out of core dumps.
  Mapping(int file, std::uint64_t offset, std::size_t bytes);
  // Private zeros, which take memory once they are written.
  static Mapping anonymous(std::size_t bytes);
  Mapping(Mapping&& other) noexcept { swap(other); }
  Mapping& operator=(Mapping other) noexcept {
    swap(other);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  std::size_t size() const { return bytes_; }

 private:
  Mapping(std::size_t bytes, int protection);
  void swap(Mapping& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
  }

  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace shoal::detail
