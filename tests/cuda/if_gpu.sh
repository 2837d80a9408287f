#!/usr/bin/env bash
# if_gpu.sh SHOAL COMMAND... runs the command if that `shoal` can use a GPU, and otherwise says why
# not and exits with 77.
"$1" bench barrier --device cuda -n 1 >/dev/null || { (($? == 2)) && exit 77; } || exit 1
exec "${@:2}"
