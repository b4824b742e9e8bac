# shellcheck shell=bash
# Message and datagram endpoints in brief: some of upstream's cases, and some scenarios of each kind.
# Runs in: quick rxe 1

status=0
fabtests fi_cm_data fi_msg_sockets "fi_cq_data -e msg" "fi_av_xfer -e dgram" || status=1
if [ "${WEFT_SHIM_PROFILE:-}" = irdma ]; then
    echo "NOT RUN: fi_shared_ctx, since this adapter has no shared receive queue"
else
    fabtests "fi_shared_ctx -e msg --no-tx" || status=1
fi
for scenario in connections::{every_transfer,a_killed,probes} datagrams::a_short devices:: strangers::upstream_calls; do
    scenarios weft_verbs "$scenario" || status=1
done
exit $status
