#!/usr/bin/env bash
# exports.sh BUILD_DIR checks the libraries' sonames, and that they export only what headers declare.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$here/../..
source "$here/expect.sh"

soname() { objdump -p "$1" | awk '$1 == "SONAME" { print $2 }'; }
symbols() { nm --dynamic --defined-only --demangle "$1" | cut -d ' ' -f 3-; }
# undeclared FOLDER prints the words of its input that no header there has, outside comments.
undeclared() {
  grep -oE '\w+' | sort -u | grep -vxFf <(grep -rh '' "$1" | sed 's://.*::' | grep -oE '\w+')
}

library=$1/lib/libshoal.so
expect "The soname" "$(soname "$library")" libshoal.so.1
names=$(symbols "$library" |
  sed -E 's/^(typeinfo|typeinfo name|vtable) for //; s/\[abi:\w+\]//g; s/\(.*//')
expect "Symbols outside namespace shoal" "$(grep -v ^shoal:: <<<"$names")" ""
expect "Symbols in shoal::detail" "$(grep ^shoal::detail <<<"$names")" ""
expect "Names that no public header has" "$(undeclared "$root/include" <<<"$names")" ""

for name in hccl ascendcl acl_rt nnopbase opapi msprofiler shoal_ascend; do
  library=$1/ascend/lib64/lib$name.so
  expect "The soname" "$(soname "$library")" "lib$name.so"
  # The six forward each function F to the implementation's shoal_F.
  prefix=$([[ $name != shoal_ascend ]] || echo shoal_)
  names=$(symbols "$library")
  # It also exports the bridge from PyTorch.
  if [[ $prefix ]]; then
    names=$(grep -vxE 'shoal_(bridge|(adopt|release)_communicator|(use|finish)_device)' <<<"$names")
  fi
  expect "Symbols of lib$name.so that are not its C functions" \
    "$(grep -vxE "$prefix(acl|Hccl)[A-Za-z0-9]+" <<<"$names")" ""
  expect "Functions of lib$name.so that no header has" \
    "$(undeclared "$root/ascend/include" <<<"${names//shoal_/}")" ""
done
