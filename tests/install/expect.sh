# expect WHAT ACTUAL EXPECTED ends the script unless the two are equal.
expect() {
  [[ $2 == "$3" ]] && return
  printf '%s: got\n%s\nbut expected\n%s\n' "$1" "$2" "${3:-nothing}"
  exit 1
}
