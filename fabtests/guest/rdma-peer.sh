# shellcheck shell=bash
# Message and datagram endpoints with other software: upstream's verbs, plain rdma_cm peers, and ofi_rxm on top.
# Runs in: full rxe 1

status=0
export WEFT_TEST_RDMA_PEER=$TOOLS/rdma_peer
for external in no yes; do
    FI_WEFT_VERBS_EXTERNAL_QP=$external scenarios weft_verbs strangers:: || status=1
done
FI_WEFT_VERBS_ALLOW_LAYERING=yes FI_UNIVERSE_SIZE=16 "$TOOLS/weft-runner" --provider 'weft_verbs;ofi_rxm' \
    --expect weft_verbs --address "$VM_ADDR" --patience 30 --timeout 600 \
    "fi_av_xfer -e rdm" "fi_cq_data -e rdm" fi_rdm_tagged_peek "fi_unexpected_msg -e rdm" \
    "fi_rdm_tagged_pingpong -I 5 -v" "fi_rma_bw -e rdm -o read" || status=1
exit $status
