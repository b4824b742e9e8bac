# shellcheck shell=bash
# Eight processes under random kills, pauses and restarts. The argument is the time in seconds; the default is 600.

test_soak() {
    [[ $# -le 1 && ${1:-600} =~ ^[0-9]+$ ]] || die "usage: scripts/test soak [SECONDS]"
    need_provider "${WEFT_TEST_PROVIDER:-weft_shm}"
    need_scenarios
    export WEFT_TEST_SOAK=${1:-600} WEFT_TEST_SEED=${WEFT_TEST_SEED:-$RANDOM}
    say "soaking for $WEFT_TEST_SOAK s with WEFT_TEST_SEED=$WEFT_TEST_SEED"
    ulimit -S -n 1024
    LD_LIBRARY_PATH=$UPSTREAM/lib "$TOOLS/weft-scenarios" soak::
}
