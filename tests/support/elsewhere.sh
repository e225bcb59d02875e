#!/bin/sh
# A launcher that leaves the worker nothing but the work folder: another /tmp, working folder and
# environment, no standard input, and noise on both streams.
echo 'queued behind {"result": 7}'
echo 'granted an allocation' >&2
scratch=$(mktemp -d "$1/node.XXXXXX") && shift && cd "$scratch" || exit
exec env -i PATH=/usr/bin:/bin HOME="$scratch" TMPDIR="$scratch" "$@" </dev/null
