# shellcheck shell=bash
# The scenarios of message and datagram endpoints, with queue pairs that rdma_cm manages and with external ones.
# Runs in: full rxe 1
# Runs in: full rxe 2
# Runs in: siw siw 1

# Soft-iWARP has neither datagrams nor atomics, and ends a connection whose receives run out.
status=0
# It also connects by TCP inside rdma_connect, so only the kernel can limit the wait for a silent host.
[[ $VM_DEVICE != siw* ]] || echo 1 >/proc/sys/net/ipv4/tcp_syn_retries
for external in no yes; do
    export FI_WEFT_VERBS_EXTERNAL_QP=$external
    if [[ $VM_DEVICE == siw* ]]; then
        scenarios weft_verbs connections:: --skip atomics --skip unreported || status=1
    else
        scenarios weft_verbs connections:: || status=1
    fi
done
[[ $VM_DEVICE == siw* ]] || scenarios weft_verbs datagrams:: || status=1
exit $status
