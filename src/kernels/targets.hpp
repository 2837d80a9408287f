// The instruction sets that get kernels: AVX-512, AVX2 and SSSE3 on x86-64, and NEON on AArch64.
// Include this before any header of Highway's.
#pragma once

// The floor on x86-64, in place of a scalar target that would need code of its own.
#define HWY_WANT_SSSE3 1
// SSE4 adds little to SSSE3, and the loops need to know a vector's size, which SVE does not tell.
#define HWY_DISABLED_TARGETS (HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
