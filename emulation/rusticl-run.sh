#!/bin/sh
# Usage: rusticl-run.sh PROGRAM [ARG...]     (after setup.sh .emulation/rusticl rusticl)
# Runs a program of this machine with Mesa's OpenCL on its CPU, which executes what PoCL lacks:
# half arithmetic and cl_khr_integer_dot_product. As REMOTE_TUNE_EMULATOR, it runs the worker.
set -eu
root=$(cd "${RUSTICL_SYSROOT:-$(dirname "$0")/../.emulation/rusticl}/root" && pwd)
export RUSTICL_ENABLE=llvmpipe OCL_ICD_VENDORS="$root/etc/OpenCL/vendors/rusticl.icd"
export GALLIUM_OVERRIDE_CPU_CAPS=avx   # with AVX-512, LLVM 19 aborts on some kernels in half
export XDG_CACHE_HOME="$root/../cache"
exec 9<"$root/usr/lib/clc"   # setup.sh has Mesa look for libclc there
exec "$root"/usr/lib/*/ld-linux-*.so.? --library-path "$(echo "$root"/usr/lib/*-linux-gnu)" "$@"
