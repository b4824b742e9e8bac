# shellcheck shell=bash
# Two equal ports: large transfers are striped over both, by the devices' own packet counters.
# Runs in: full rxe 1

/bin/ip link add eth1 type dummy
trap 'rdma link delete rxe1; ip link delete eth1' EXIT
ip link set eth1 mtu 4200 up
ip addr add 192.168.78.1/24 dev eth1
rdma link add rxe1 type rxe netdev eth1

packets() {
    local counters=/sys/class/infiniband/$1/ports/1/hw_counters
    echo 0 >"$counters/lifespan"
    cat "$counters/sent_pkts"
}

# second_share COMMAND...: the second device's part of the packets that the command causes, in percent.
second_share() {
    local first second
    first=$(packets rxe0) second=$(packets rxe1)
    "$@" >&2 || return
    first=$(($(packets rxe0) - first)) second=$(($(packets rxe1) - second))
    echo $((100 * second / (first + second)))
}

for kind in messages writes reads; do
    share=$(second_share scenarios weft_verbs "one_sided::a_stream_of_large_$kind")
    echo "$kind: $share% of the packets on the second rail"
    [ "$share" -ge 25 ]
done
share=$(FI_WEFT_VERBS_RAILS=1 second_share scenarios weft_verbs one_sided::a_stream_of_large_messages)
[ "$share" = 0 ]
some_scenarios weft_verbs one_sided:: flush::cancelled_buffers rdma_faults::both_sides
