// Owners of file descriptors and of mappings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace shoal::detail {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  Descriptor duplicate() const;
  // Tells memory files apart, in any process.
  std::uint64_t inode() const;

 private:
  int number_ = -1;
};

// A sparse file in memory. It has no path, so it is gone with the last process that holds it.
Descriptor make_memory_file(const char* name, std::uint64_t bytes);

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

// A shared, writable mapping, aligned for huge pages and left out of core dumps.
class Mapping {
 public:
  Mapping() = default;
  Mapping(int file, std::uint64_t offset, std::size_t bytes);
  Mapping(Mapping&& other) noexcept { swap(other); }
  Mapping& operator=(Mapping other) noexcept {
    swap(other);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }

 private:
  void swap(Mapping& other) noexcept {
    std::swap(reserved_, other.reserved_);
    std::swap(reserved_bytes_, other.reserved_bytes_);
    std::swap(data_, other.data_);
  }

  void* reserved_ = nullptr;
  std::size_t reserved_bytes_ = 0;
  std::byte* data_ = nullptr;
};

}  // namespace shoal::detail
