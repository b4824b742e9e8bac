# shellcheck shell=bash
# What RDM endpoints ask of an adapter, and how they take its limits and a cluster's faults.
# Runs in: full rxe 1
# Runs in: full rxe 2

# shellcheck source=fabtests/guest/adapter/cases.sh
. fabtests/guest/adapter/cases.sh

if [ "$VM_GUESTS" = 2 ]; then
    run_cases weft_verbs flap
    exit
fi

# Not passive-atomic: atomics go through the target's engine.
status=0
run_cases weft_verbs "${FAST[@]}" passive-{write,read} passive-write-own-keys passive-read-at-once \
    reg-{send,write,read,implicit} memory-kinds inline-irdma no-ack-timeout ports || status=1
run_cases weft idle-poll || status=1
# These two mostly sleep.
run_cases weft_verbs seldom &
run_cases weft_verbs busy || status=1
wait $! || status=1
exit $status
