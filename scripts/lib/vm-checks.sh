# shellcheck shell=bash
# Runs in a guest: the checks of fabtests/guest that its arguments name, each in a subshell that has these functions.

cd "$(dirname "$0")/../.." || exit

# fabtests ARGUMENT...: upstream's fabtests on weft_verbs, within this guest.
fabtests() {
    # A server pins a gigabyte between a request and its accept, which takes long under emulation.
    local -x FI_WEFT_VERBS_CONNECT_TIMEOUT=60000
    "$TOOLS/weft-runner" --provider weft_verbs --address "$VM_ADDR" --patience 30 "$@"
}

# scenarios PROVIDER ARGUMENT...: with two guests, the first runs them and the second hosts their peers.
# ADDRESS chooses another address of this guest for the endpoints, and SLOWNESS another factor on time limits.
scenarios() {
    local -x WEFT_TEST_PROVIDER=$1 WEFT_TEST_ADDRESS=${ADDRESS:-$VM_ADDR} LD_LIBRARY_PATH=$UPSTREAM/lib
    local -x WEFT_TEST_SLOWNESS=${SLOWNESS:-4}
    local status=0 agent port=$((7000 + ++meetings))
    shift
    if [ "$VM_GUESTS" = 1 ]; then
        "$TOOLS/weft-scenarios" "$@"
    elif [ "$VM_RANK" = 0 ]; then
        meet
        WEFT_TEST_AGENT=$VM_PEER:$port "$TOOLS/weft-scenarios" "$@" || status=1
        meet
        return $status
    else
        FI_PROVIDER=$WEFT_TEST_PROVIDER WEFT_TEST_AGENT=$VM_ADDR:$port "$TOOLS/weft-scenarios" --agent "$VM_ADDR:$port" &
        agent=$!
        while [ -z "$(ss -Hltn "sport = $port")" ] && kill -0 $agent; do sleep 0.1; done
        meet
        meet
        kill $agent
    fi
}

# some_scenarios PROVIDER TEXT...: those whose names contain one of the texts.
some_scenarios() {
    local text status=0
    for text in "${@:2}"; do scenarios "$1" "$text" || status=1; done
    return $status
}

# Waits for the other guest to reach the same call, or to leave the check.
meet() {
    local name=$check.$((++meetings)) other=$((VM_GUESTS - 1 - VM_RANK))
    : >"$VM_CONTROL/at.$name.$VM_RANK"
    until [ -e "$VM_CONTROL/at.$name.$other" ]; do
        if [ -e "$VM_CONTROL/at.$check.$other" ] && [ ! -e "$VM_CONTROL/at.$name.$other" ]; then return 1; fi
        sleep 0.2
    done
}

failures=0
for check in "$@"; do
    started=$SECONDS meetings=0 verdict=passed
    # In a condition the subshell would ignore set -e.
    (
        set -euo pipefail
        # shellcheck source=/dev/null
        . "fabtests/guest/$check.sh"
    )
    status=$?
    [ $status = 0 ] || verdict=FAILED failures=$((failures + 1))
    echo "== $check $verdict in $((SECONDS - started)) s"
    vm-barrier "$check"
done
[ $failures = 0 ]
