# shellcheck shell=bash
# For the checks that run the program `adapter`.

# shellcheck disable=SC2034 # for the checks
FAST=(passive-write-at-once passive-read-own-keys requests queue-pairs inline-bnxt no-srq lost-route)

# run_cases PROVIDER CASE...
run_cases() {
    local name started status=0
    for name in "${@:2}"; do
        started=$SECONDS
        if LD_LIBRARY_PATH=$UPSTREAM/lib timeout 300 "$TOOLS/adapter" "$1" "$name"; then
            echo "ok $name on $1, in $((SECONDS - started)) s"
        else
            echo "FAILED $name on $1, with status $?"
            status=1
        fi
    done
    return $status
}
