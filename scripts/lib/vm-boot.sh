# shellcheck shell=dash
# Runs in the guest once its root is mounted: sets up the network and the RDMA device, runs the command, powers off.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
export VM_ADDR="192.168.77.$((VM_RANK + 1))" VM_PEER="192.168.77.$((VM_GUESTS - VM_RANK))"
export VM_ADDR6="fd77::$((VM_RANK + 1))" VM_PEER6="fd77::$((VM_GUESTS - VM_RANK))"
export VM_VACANT=192.168.77.99
cp "$VM_CONTROL/vm-barrier" /run/bin/
hostname "vm$VM_RANK"
printf '%s\n' '127.0.0.1 localhost' '192.168.77.1 vm0' '192.168.77.2 vm1' >/etc/hosts
: >/etc/resolv.conf
# Upstream's verbs provider scans /proc/kallsyms at every start, which takes seconds under emulation.
mount --bind /dev/null /proc/kallsyms
ulimit -l unlimited
ulimit -n 65536
# busybox's own ip lacks the link types.
[ "$VM_GUESTS" = 2 ] || /bin/ip link add eth0 type dummy
echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
ip link set lo up
ip link set eth0 mtu 4200 up
ip addr add "$VM_ADDR/24" dev eth0
ip addr add "$VM_ADDR6/64" dev eth0
[ "$VM_DEVICE" = none ] || rdma link add "${VM_DEVICE}0" type "$VM_DEVICE" netdev eth0
# Boot used one CPU: with several, QEMU 7.2 can run stale code while the kernel patches itself.
for cpu in /sys/devices/system/cpu/cpu[1-9]*/online; do
    [ ! -e "$cpu" ] || echo 1 >"$cpu"
done
/run/bin/vm-barrier up
set +e
/bin/bash "$VM_CONTROL/command" </dev/null >>"$VM_CONTROL/out.$VM_RANK" 2>&1
echo $? >"$VM_CONTROL/status.$VM_RANK"
/run/bin/vm-barrier down
reboot -f
