#!/bin/sh
# Runs each sample, and writes outputs/. It needs only IREE's iree-run-module, on PATH or
# given as the arguments: sh run.sh /data/local/tmp/iree-run-module
set -e
[ $# -gt 0 ] || set -- "${IREE_RUN_MODULE:-iree-run-module}"
case $1 in /*) ;; */*) tool=$PWD/$1; shift; set -- "$tool" "$@" ;; esac
cd "$(dirname "$0")"
rm -rf outputs state
mkdir outputs state
"$@" --module=module.vmfb --function=main --device=local-sync --input=2xf32=@inputs/0000-0.bin --output=@outputs/8a74a101-0000-0.bin
"$@" --module=module.vmfb --function=main --device=local-sync --input=2xf32=@inputs/0001-0.bin --output=@outputs/8a74a101-0001-0.bin
rm -r state
uname -nsm >outputs/device.txt 2>/dev/null || true
echo "Done. Copy outputs/ back into the pack, and run: lockstep check --recorded=PACK"
