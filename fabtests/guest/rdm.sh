# shellcheck shell=bash
# RDM endpoints in brief: some of upstream's cases, and some scenarios of each kind.
# Runs in: quick rxe 1

status=0
fabtests "fi_av_xfer -e rdm" "fi_cq_data -e rdm" fi_rdm_tagged_peek fi_rdm_rma_event "fi_multi_recv -e rdm" || status=1
some_scenarios weft_verbs rdma:: cache:: rdma_sending:: secrets:: rdma_faults::a_killed || status=1
some_scenarios weft hybrid:: clients::an_rdm_descriptor secrets::no_socket || status=1
exit $status
