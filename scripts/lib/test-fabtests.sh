# shellcheck shell=bash
# Upstream's fabtests on weft_shm, with and without CMA. Arguments go to the runner; try --help.
# Part of the default run.

test_fabtests() {
    need_provider weft_shm
    need_runner
    if [ $# -gt 0 ]; then
        "$TOOLS/weft-runner" "$@"
        return
    fi
    need_newest_libfabric
    # The cases sleep for much of their time, and each run has a network of its own, so two run at once.
    # A background job would ignore SIGINT, which sighandler_test raises.
    local runner=(env "--default-signal=INT,QUIT" "$TOOLS/weft-runner")
    local status=0 log=$TARGET/fabtests-no-cma.log other
    "${runner[@]}" --list standard,extra --variant no-cma --env "LD_LIBRARY_PATH=$NEWEST/lib" >"$log" 2>&1 &
    other=$!
    "${runner[@]}" --list multi-recv --variant default,sar,mmap || status=1
    "${runner[@]}" --list standard,extra || status=1
    wait "$other" || status=1
    # The other runs are on libfabric 2.1, so this one covers the newest release as well.
    say "without CMA, on libfabric 2.6"
    cat "$log"
    return "$status"
}
