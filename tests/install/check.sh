#!/usr/bin/env bash
# check.sh BUILD_DIR installs that build, moves the tree, and uses it as an outside project would.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
build=$1
work=$(realpath "$(mktemp -d)")
trap 'rm -rf "$work"' EXIT
unset LD_LIBRARY_PATH DESTDIR
source "$here/expect.sh"

prefix=$work/moved
"$CMAKE" --install "$build" --prefix "$work/first"
mv "$work/first" "$prefix"

expect "Text files that name a place outside the tree" \
  "$(grep -rIlF -e "$work/first" -e "$build" -e "${here%/tests/install}/" "$prefix")" ""
loaded=$(ldd "$prefix/bin/shoal" | awk '/libshoal/ { print $3 }')
expect "The library that the command loads" "$(realpath "$loaded")" \
  "$(realpath "$prefix/lib/libshoal.so")"

# Third-party headers are on this machine's include path, so compiling would not notice them.
# The standard library's headers are those with neither a folder nor a suffix.
includes=$(grep -rhE '^\s*#\s*include' "$prefix/include/shoal")
expect "Third-party headers in the public ones" \
  "$(grep -vE '<[a-z_]+>|[<"]shoal/' <<<"$includes")" ""

check_program() {
  local alone pair
  alone=$("$1")
  expect "$1 alone" "$alone" "1 10"
  pair=$("$prefix/bin/shoal" run -n 2 "$1")
  expect "$1 on two ranks" "$pair" $'3 20\n3 20'
}

"$CMAKE" -S "$here/consumer" -B "$work/by_cmake" -DCMAKE_PREFIX_PATH="$prefix"
"$CMAKE" --build "$work/by_cmake"
check_program "$work/by_cmake/consumer"

flags=$(PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig PKG_CONFIG_PATH='' pkg-config --cflags --libs shoal)
# shellcheck disable=SC2086  # The flags are several words.
"$CXX" -std=c++20 -Wall -Wextra -Wpedantic -Werror "$here/consumer/main.cpp" $flags \
  -Wl,-rpath,"$prefix/lib" -o "$work/by_pkg_config"
check_program "$work/by_pkg_config"
