# shellcheck shell=bash
# The guests themselves, with no libfabric: rdma-core's rping exchanges checked data between them.
# Runs in: full rxe 2
# Runs in: siw siw 2

if [ "$VM_RANK" = 0 ]; then
    timeout 60 rping -s -a "$VM_ADDR" -C 10 -V &
    until rdma res show cm_id | grep -q LISTEN; do kill -0 $!; done
    meet
    wait $!
else
    meet
    timeout 60 rping -c -a "$VM_PEER" -C 10 -V -v | grep -c 'ping data' | grep -qx 10
fi
