#!/usr/bin/env bash
# Runs all that needs a GPU: the tests, the tests under compute-sanitizer, and the benchmarks.
# Usage: bench/cuda/run.sh [BUILD], where BUILD is a finished build. Without one it makes its own.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
bin=${1:-$root/build/cuda}/bin

if (($# == 0)); then
  cmake -S "$root" --preset release -B "$root/build/cuda" -DSHOAL_CUDA=ON
  cmake --build "$root/build/cuda" --target cuda_test cuda_bench shoal_cli
fi

# First, since they fail without a GPU, where the tests would only skip.
for ranks in 2 4 8; do "$bin/cuda_bench" $ranks; done
for ranks in 2 4; do "$bin/shoal" run -n $ranks "$bin/cuda_bench"; done

"$bin/cuda_test" --gtest_filter='-*/host'

# Not the tests that hold a stream back, fault, kill or fill the GPU on purpose.
sanitized='*EveryCall*/gpu:*EveryType*/gpu:*ThroughTheHost/gpu:*FreedAddress*/gpu:*OneThread*/gpu'
sanitized+=':*Transfers*/gpu:*Mismatch*/gpu:*NoKernelOutlives*/gpu:*VirtualAndManaged*'
compute-sanitizer --target-processes all --error-exitcode 1 "$bin/cuda_test" \
  --gtest_filter="$sanitized"
