# shellcheck shell=bash
# RDM endpoints on soft-iWARP, which has no immediate data, no atomics and no receiver-not-ready retries.
# Runs in: siw siw 1

status=0
fabtests "fi_cq_data -e rdm" fi_rdm_tagged_peek "fi_multi_recv -e rdm" || status=1
scenarios weft_verbs rdma:: --skip idle_peer || status=1
some_scenarios weft_verbs rdma_faults::a_refused rdma_faults::a_killed rdma_faults::both_sides rdma_faults::a_stopped flush::a_cancel_spares || status=1
exit $status
