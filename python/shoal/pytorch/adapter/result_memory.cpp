#include "result_memory.hpp"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "process_local.hpp"

namespace shoal::pytorch {
namespace result_memory {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20;
// A layer has two results, and its gradient two more.
constexpr std::size_t max_idle_blocks = 4;

constexpr std::size_t round_up(std::size_t bytes) {
  return (bytes + huge_page - 1) / huge_page * huge_page;
}

class Block {
 public:
  // One more huge page leaves room to start at a boundary.
  explicit Block(std::size_t capacity)
      : capacity_(capacity),
        mapping_(mmap(nullptr, capacity + huge_page, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    TORCH_CHECK_WITH(OutOfMemoryError, mapping_ != MAP_FAILED, "Shoal cannot allocate ", capacity,
                     " bytes for a result.");
    madvise(data(), capacity_, MADV_HUGEPAGE);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { munmap(mapping_, capacity_ + huge_page); }

  void* data() const {
    const auto address = reinterpret_cast<std::uintptr_t>(mapping_);
    return static_cast<std::byte*>(mapping_) + (round_up(address) - address);
  }
  std::size_t capacity() const { return capacity_; }

 private:
  std::size_t capacity_;
  void* mapping_;
};

class IdleBlocks {
 public:
  std::unique_ptr<Block> take(std::size_t bytes) {
    // The number of rows differs a little from call to call.
    const std::size_t roomy = round_up(bytes + bytes / 8);
    const auto fits = [&](const auto& each) {
      return each->capacity() >= bytes && each->capacity() < 2 * roomy;
    };
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(blocks_, fits);
    if (found == blocks_.end()) return std::make_unique<Block>(roomy);
    std::unique_ptr<Block> block = std::move(*found);
    blocks_.erase(found);
    return block;
  }

  void put(std::unique_ptr<Block> block) {
    // The kernel takes the pages back if it runs short, and otherwise leaves them mapped.
    madvise(block->data(), block->capacity(), MADV_FREE);
    const std::lock_guard lock(mutex_);
    if (blocks_.size() == max_idle_blocks) blocks_.pop_back();
    blocks_.insert(blocks_.begin(), std::move(block));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Block>> blocks_;  // The latest comes first.
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes < huge_page) return c10::GetCPUAllocator()->allocate(bytes);
    Block* const block = process_local<IdleBlocks>().take(bytes).release();
    const auto release = [](void* context) {
      process_local<IdleBlocks>().put(std::unique_ptr<Block>(static_cast<Block*>(context)));
    };
    return {block->data(), block, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace
}  // namespace result_memory

at::Tensor empty_on_reused_pages(at::IntArrayRef shape, at::ScalarType scalar) {
  // It is never destroyed, since tensors may outlive this module's statics.
  static auto* const allocator = new result_memory::Allocator();
  return at::detail::empty_generic(shape, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   scalar, std::nullopt);
}

}  // namespace shoal::pytorch
