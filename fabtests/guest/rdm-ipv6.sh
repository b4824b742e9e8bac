# shellcheck shell=bash
# RDM endpoints on a global IPv6 address, and on a link-local one with its scope.
# Runs in: full rxe 1
# Runs in: full rxe 2

status=0
for ADDRESS in "$VM_ADDR6" "$(ip -o -6 addr show dev eth0 scope link | awk -F'[ /]+' '{ print $4; exit }')%eth0"; do
    echo "on $ADDRESS"
    scenarios weft_verbs rdma::every_operation_works || status=1
    scenarios weft hybrid::each_peer || status=1
done
exit $status
