#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: makes the host's files its root, with writes kept in guest memory.
# The VM_ variables come from the kernel's command line.
/bin/busybox --install -s /bin
set -e
while read -r module; do insmod "/mod/$module.ko"; done </mod/order
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose host /lower
mount -t tmpfs tmpfs /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/shm /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
mount -t devpts devpts /new/dev/pts
mount -t tmpfs tmpfs /new/run
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
mount -t 9p -o $options scratch "/new$VM_SCRATCH"
mkdir /new/run/bin
cp /bin/busybox /new/run/bin/
exec switch_root /new /run/bin/busybox sh "$VM_CONTROL/boot"
