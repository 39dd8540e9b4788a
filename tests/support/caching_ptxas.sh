#!/bin/bash
# ptxas with a cache. XLA assembles a kernel again for each program that holds it, and so does each check for spills.
set -euo pipefail
root=${0%/*}/..
source='' output='' verbose='' flags=()
for argument; do
    if [ "$output" = next ]; then output=$argument; continue; fi
    case $argument in
        -o) output=next ;;
        -v) verbose=1 ;;
        --warn-on-spills) ;;
        *) if [ -f "$argument" ]; then source=$argument; else flags+=("$argument"); fi ;;
    esac
done
if [ -z "$source" ] || [ -z "$output" ]; then
    exec "$root/real-ptxas" "$@"
fi

# Most kernels are tiny, and each process started here costs about as much as assembling one.
sums=$(sha256sum - "$source" <<<"${flags[*]}")
entry=$root/cubins/${sums:0:32}${sums:68:32}
if [ ! -f "$entry" ]; then
    if ! log=$("$root/real-ptxas" -v "${flags[@]}" "$source" -o "$entry.$$" 2>&1); then
        echo "$log" >&2
        exit 1
    fi
    echo "$log" >"$entry.$$.log"
    mv "$entry.$$.log" "$entry.log"
    mv "$entry.$$" "$entry"
fi
if [ -n "$verbose" ]; then
    echo "$(<"$entry.log")" >&2
fi
exec cp "$entry" "$output"
