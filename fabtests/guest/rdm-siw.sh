# shellcheck shell=bash
# RDM endpoints on soft-iWARP, which has no immediate data, no atomics and no receiver-not-ready retries.
# Runs in: siw siw 1
# Runs in: siw siw 2

status=0
if [ "$VM_GUESTS" = 1 ]; then
    fabtests fi_getinfo_test "fi_av_xfer -e rdm" "fi_cq_data -e rdm" fi_rdm_tagged_peek "fi_multi_recv -e rdm" \
        "fi_unexpected_msg -e rdm" "fi_flood -e rdm" "fi_rma_bw -e rdm" "fi_rdm_tagged_bw -I 5 -v" || status=1
fi
scenarios weft_verbs rdma || status=1
scenarios weft hybrid:: || status=1
exit $status
