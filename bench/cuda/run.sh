#!/usr/bin/env bash
# Runs all that needs a GPU: the benchmarks, the tests, and the tests under compute-sanitizer.
# It goes on after a part that fails, and lists those at the end. SHOAL_PYTHON must name a Python
# whose PyTorch has CUDA.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
bin=build/release/bin
failed=()
part() { echo "== $1" && { "${@:2}" || failed+=("$1"); }; }

cmake --preset release >/dev/null
cmake --build build/release --target shoal_cli
# Without a GPU this says what is missing, where the tests would only skip.
$bin/shoal bench --device cuda -n 2 -f 16
cmake --build build/release

for ranks in 2 4 8; do part "$ranks threads" $bin/cuda_bench $ranks; done
for ranks in 2 4; do part "$ranks processes" $bin/shoal run -n $ranks $bin/cuda_bench; done
part "C++ and ACL tests" ctest --test-dir build/release --output-on-failure \
  -R '^Cuda|^Ascend.Programs' -E '/host|StandIn'

if "${SHOAL_PYTHON:-false}" -c 'import torch; assert torch.cuda.is_available()'; then
  part "PyTorch tests" ./dev python -m pytest -rs tests/python/test_gpu.py -k real
  for ranks in 2 4; do
    # Gloo's threads need cores too.
    part "$ranks processes through PyTorch" \
      ./dev python -m shoal run --no-pin -n $ranks python -m bench.cuda.through_pytorch
  done
else
  failed+=("PyTorch, since SHOAL_PYTHON names none that has CUDA")
fi

# Not the tests that hold a stream back, fault, kill or fill the GPU on purpose.
sanitized='*EveryCall*/gpu:*EveryType*/gpu:*ThroughTheHost/gpu:*FreedAddress*/gpu:*OneThread*/gpu'
sanitized+=':*Order.Transfers*/gpu:*Mismatch*/gpu:*NoKernelOutlives*/gpu:*VirtualAndManaged*:*Fused*/gpu'
sanitize=(compute-sanitizer --target-processes all --error-exitcode 1)
part memcheck "${sanitize[@]}" $bin/cuda_test --gtest_filter="$sanitized"
# Only the norm's kernel has shared memory and barriers.
for tool in racecheck synccheck; do
  part $tool "${sanitize[@]}" --tool $tool $bin/cuda_test --gtest_filter='*Fused.EveryType*/gpu'
done

((${#failed[@]} == 0)) || { printf 'failed: %s\n' "${failed[@]}" >&2 && exit 1; }
