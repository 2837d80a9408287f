// Architecture-specific instructions and queries, other than those of src/kernels.
#pragma once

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

// Whether cores may sit behind different last-level caches, as on AMD's chiplets.
inline bool has_cache_domains() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace shoal::detail
