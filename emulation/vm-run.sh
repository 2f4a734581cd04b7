#!/bin/sh
# Usage: vm-run.sh DIR PORT [QEMU-OPTION...]     (DIR from vm-setup.sh)
# Boots the board, whose ssh or adb then answers on 127.0.0.1:PORT. It can reach nothing, and keeps nothing.
#   ssh -i DIR/key -p PORT user@127.0.0.1        adb connect 127.0.0.1:PORT
set -eu
dir=$(cd "$1" && pwd); port=$2; shift 2
exec qemu-system-aarch64 -M virt -cpu "${QEMU_CPU:-cortex-a53}" -smp 2 -m 2G -nographic -monitor none -no-reboot \
    -kernel "$dir/boot/vmlinuz" -initrd "$dir/boot/initrd" -append 'quiet panic=-1 cryptomgr.notests' \
    -fsdev "local,id=root,path=$dir/root,security_model=none,readonly=on" \
    -device virtio-9p-device,fsdev=root,mount_tag=root \
    -netdev "user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:$port-:22" -device virtio-net-device,netdev=net \
    -device virtio-rng-device "$@"
