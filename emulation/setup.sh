#!/bin/sh
# Usage: setup.sh DIR arm64|armhf|mali|rusticl, or one of vm-setup.sh's boards
# An emulated Debian 12 board with Python, gRPC and PoCL; or Mesa's Mali compiler with no Mali;
# or Mesa's OpenCL for this machine's CPU.
set -eu
here=$(dirname "$0"); dir=$1
case $2 in ssh-* | adb-*) exec "$here/vm-setup.sh" "$@" ;; esac
if [ "$2" = mali ]; then
    exec "$here/mksysroot.sh" "$dir" trixie,trixie-backports arm64 -t trixie-backports \
        mesa-drm-shim mesa-opencl-icd python3 python3-pyopencl
fi
if [ "$2" = rusticl ]; then
    "$here/mksysroot.sh" "$dir" trixie,trixie-backports "$(dpkg --print-architecture)" \
        -t trixie-backports mesa-opencl-icd
    ln -sfnr "$dir"/root/usr/lib/llvm-*/lib "$dir/root/usr/lib/lib"   # where it finds Clang's headers
    # Its path to libclc is built in. One of the same length leads to what rusticl-run.sh opens.
    LC_ALL=C exec sed -i 's#/usr/lib/clc/#/dev/fd/9/.//#g' "$dir"/root/usr/lib/*/libRusticlOpenCL.so.1.*
fi
"$here/mksysroot.sh" "$dir" bookworm "$2" \
    python3 python3-numpy python3-grpcio python3-protobuf python3-pyopencl pocl-opencl-icd

# Without this file the guest would read the host's. It matches the CPUs in board-run.sh.
if [ "$2" = arm64 ]; then part=0xd08 features="fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
else part=0xc0f features="half thumb fastmult vfp edsp neon vfpv3 tls vfpv4 idiva idivt vfpd32"; fi
mkdir -p "$dir/root/proc"
for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nFeatures\t: %s\nCPU implementer\t: 0x41\nCPU part\t: %s\n\n' \
        "$core" "$features" "$part"
done > "$dir/root/proc/cpuinfo"
