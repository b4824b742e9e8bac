# shellcheck shell=bash
# Instructions, by callgrind: RDM's fi_tsend beside ofi_rxm's, and what an idle device adds to shared memory.
# Runs in: full rxe 1
# Needs: valgrind

# count FUNCTION ROUNDS PROVIDER BYTES [BYSTANDER]: the instructions within the function, in each round.
count() {
    local profile=$VM_SCRATCH/callgrind.$1.$3.$4
    # rxm clears large pools, which is slow with string instructions, and does not cap its completion queue.
    GLIBC_TUNABLES=glibc.cpu.x86_rep_stosb_threshold=0x7fffffff FI_UNIVERSE_SIZE=16 LD_LIBRARY_PATH=$UPSTREAM/lib \
        timeout 900 valgrind -q --tool=callgrind --toggle-collect="$1" --callgrind-out-file="$profile" --log-file="$profile.log" \
        "$TOOLS/rdm_cost" pingpong "$3" "$VM_ADDR" "$4" "$2" "${@:5}" || return
    echo $(($(sed -n 's/^totals: //p' "$profile") / $2))
}

# report WHAT OURS THEIRS: fails only if nothing was counted.
report() {
    [ "$2" -gt 0 ] && [ "$3" -gt 0 ] && echo "$1: $2 against $3 instructions, $((100 * $2 / $3))%"
}

status=0
ours=$(count counted_send 200 weft_verbs 1024)
theirs=$(count counted_send 200 'verbs;ofi_rxm' 1024)
report "fi_tsend of 1 KiB, weft_verbs against verbs;ofi_rxm" $((ours / 2)) $((theirs / 2)) || status=1
joined=$(count counted_round 2000 weft 8 weft_verbs)
alone=$(count counted_round 2000 weft_shm 8)
report "shared-memory round trip of 8 bytes, weft with an idle link against weft_shm" "$joined" "$alone" || status=1
# An idle device has to stay nearly free for shared memory.
[ $((100 * joined)) -le $((110 * alone)) ] || { echo "that is over the limit of 110%"; status=1; }
exit $status
