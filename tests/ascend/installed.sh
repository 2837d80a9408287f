#!/usr/bin/env bash
# installed.sh BUILD_DIR installs that build, moves the tree, and builds Ascend programs against it.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
examples=$here/../../examples/ascend
work=$(realpath "$(mktemp -d)")
trap 'rm -rf "$work"' EXIT
unset LD_LIBRARY_PATH DESTDIR PYTHONPATH
export SHOAL_TOKEN=$work SHOAL_TIMEOUT=60

# expect WHAT EXPECTED COMMAND... compares the sorted lines that the command prints.
expect() {
  local actual
  actual=$("${@:3}" | sort)
  [[ $actual == "$2" ]] && return
  printf '%s: got\n%s\nbut expected\n%s\n' "$1" "$actual" "${2:-nothing}"
  exit 1
}

"$CMAKE" --install "$1" --prefix "$work/first" >/dev/null
# As an archive without links would.
cp -rL "$work/first" "$work/moved here"
rm -r "$work/first"
cd "$work"
# shellcheck disable=SC1091
source "moved here/ascend/set_env.sh"
home=$ASCEND_HOME_PATH
expect "The stand-in" "$work/moved here/npu/torch_npu/__init__.py" ls "$PYTHONPATH/torch_npu/__init__.py"
expect "shoal run --npu" "$PYTHONPATH" \
  env -u PYTHONPATH "$home/../bin/shoal" run -n 1 --npu printenv PYTHONPATH
strict=(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
c=("$CXX" -x c -std=c99 "${strict[@]}" -Wstrict-prototypes -I"$home/include")
cxx=("$CXX" -x c++ -std=c++11 "${strict[@]}" -I"$home/include")

# Each header alone, with no include path of its own.
while read -r header; do
  for language in "c -std=c99" "c++ -std=c++11"; do
    # shellcheck disable=SC2086  # The language is several words.
    printf '#include "%s"\nint used;\n' "$header" | "$CXX" -x $language "${strict[@]}" -fsyntax-only -
  done
done < <(find "$home" -name '*.h')

symbols() { nm --dynamic --defined-only "$home/lib64/lib$1.so" | awk '$2 == "T" { print $3 }'; }
for name in hccl ascendcl acl_rt nnopbase opapi msprofiler; do
  expect "The functions of lib$name.so" \
    "$(symbols shoal_ascend | sed -nE 's/^shoal_(acl|Hccl)/\1/p' | sort)" symbols $name
done
undocumented() {
  for name in $(symbols hccl); do
    grep -qw "${name%GetWorkspaceSize}" "$here/../../docs/ascend.md" || echo "$name"
  done
}
expect "Functions that the manual leaves out" "" undocumented

"${c[@]}" "$examples/all_reduce.c" -L"$home/lib64" -lhccl -o all_reduce
sums=$'rank 0: 0 3 6 ... 2997\nrank 1: 0 3 6 ... 2997'
expect "C under shoal run" "$sums" "$home/../bin/shoal" run -n 2 ./all_reduce "$examples/ranks.json"
for launcher in "mpirun.openmpi --allow-run-as-root --oversubscribe" mpirun.mpich; do
  if command -v "${launcher%% *}" >/dev/null || [[ -n ${CI:-} ]]; then
    # shellcheck disable=SC2086
    expect "C under $launcher" "$sums" $launcher -n 2 ./all_reduce "$examples/ranks.json"
  fi
done

"${cxx[@]}" -Wno-sign-conversion "$examples/all_gather_add.cpp" -L"$home/lib64" -pthread \
  -lopapi -lnnopbase -lhccl -lascendcl -lacl_rt -lmsprofiler -o all_gather_add
expect "AllGatherAdd" $'rank 0: 0 of 122880 wrong\nrank 1: 0 of 122880 wrong' \
  env SHOAL_SOC=Ascend910B ./all_gather_add

expect "ctypes" $'rank 0: [1, 4, 9]\nrank 1: [1, 4, 9]\nrank 2: [1, 4, 9]' \
  python3 -B "$examples/ctypes_client.py"
env -u LD_LIBRARY_PATH python3 -B "$here/one_state.py" "$home/lib64"

# The same programs on the stand-in driver, and on a GPU. Without one, they must say what is missing.
on_cuda() {
  local with=(env SHOAL_DEVICE=cuda "$@")
  expect "C on CUDA" "$sums" "${with[@]}" "$home/../bin/shoal" run -n 2 ./all_reduce "$examples/ranks.json"
  expect "AllGatherAdd on CUDA" $'rank 0: 0 of 122880 wrong\nrank 1: 0 of 122880 wrong' \
    "${with[@]}" SHOAL_SOC=Ascend910B ./all_gather_add
  expect "ctypes on CUDA" $'rank 0: [1, 4, 9]\nrank 1: [1, 4, 9]\nrank 2: [1, 4, 9]' \
    "${with[@]}" python3 -B "$examples/ctypes_client.py"
}
if [[ -e $1/stand_in/libcuda.so.1 ]]; then on_cuda LD_LIBRARY_PATH="$1/stand_in:$LD_LIBRARY_PATH"; fi
if bash "$here/../cuda/if_gpu.sh" "$home/../bin/shoal" true 2>/dev/null; then
  on_cuda
else
  SHOAL_DEVICE=cuda ./all_gather_add >said 2>&1 && exit 1
  grep -E 'cannot .*(GPU|NVIDIA driver)' said
fi
