# shellcheck shell=bash
# RDM endpoints in brief: some of upstream's cases, and some scenarios of each kind.
# Runs in: quick rxe 1

status=0
fabtests "fi_av_xfer -e rdm" "fi_cq_data -e rdm" fi_rdm_tagged_peek fi_rdm_rma_event "fi_multi_recv -e rdm" || status=1
scenarios weft_verbs rdma:: a_killed_peer_ends_every_operation --skip idle_peer || status=1
scenarios weft hybrid:: || status=1
exit $status
