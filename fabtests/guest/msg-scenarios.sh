# shellcheck shell=bash
# The scenarios of message and datagram endpoints, with queue pairs that rdma_cm manages and with external ones.
# Runs in: full rxe 1
# Runs in: full rxe 2
# Runs in: siw siw 1

# Soft-iWARP has neither datagrams nor atomics, and ends a connection whose receives run out.
case $VM_DEVICE in
siw*) lists=(connections:: --skip atomics --skip unreported) ;;
*) lists=(connections:: datagrams::) ;;
esac
status=0
for external in no yes; do
    FI_WEFT_VERBS_EXTERNAL_QP=$external scenarios weft_verbs "${lists[@]}" || status=1
done
exit $status
