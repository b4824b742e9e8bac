# shellcheck shell=bash
# TCP between two network namespaces. Arguments: quick (the default), full, or checks; after "netem", in a guest with delay and loss.
# Part of the default run.
#
# The checks are here, apart, ipv6, soak and fabtests. here=TEXT, apart=TEXT and fabtests=TEXT pick cases by name.

test_tcp() {
    local place=()
    need_packages iproute2
    need_provider weft
    need_runner
    need_scenarios
    if [ "${1:-}" = netem ]; then
        shift
        export WEFT_NETEM=${WEFT_NETEM:-delay 500us 200us loss 0.5%} WEFT_TEST_SLOWNESS=4
        place=("$ROOT/scripts/vm" -d none -c 2 -m 10240 -t 7200)
    fi
    [ "${1:-}" != full ] || set -- here apart ipv6 soak fabtests
    "${place[@]}" env FABTESTS_BIN="$FABTESTS_BIN" UPSTREAM="$UPSTREAM" TOOLS="$TOOLS" \
        "$ROOT/fabtests/hosts/two-hosts" tcp-checks "${@:-quick}"
}
