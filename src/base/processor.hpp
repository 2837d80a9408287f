// Architecture-specific instructions and queries, other than those of src/kernels.
#pragma once

#include <cstddef>

namespace shoal::detail {

// For the body of a spin loop.
inline void relax_cpu() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void prefetch_to_write(const void* line) {
#if defined(__x86_64__)
  // The compiler emits prefetchw only for newer targets, but older processors treat it as a no-op.
  asm volatile("prefetchw (%0)" ::"r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

// Overwrites a byte in each cache line. Between cache domains, another core's next store to a line
// that only this core holds is several times quicker than one to a line that both hold.
[[gnu::always_inline]] inline void claim_lines(volatile std::byte* lines, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += 64) lines[at] = std::byte{};
}

// Whether cores may sit behind different last-level caches, as on AMD's chiplets.
inline bool has_cache_domains() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace shoal::detail
