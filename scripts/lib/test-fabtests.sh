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
    local status=0
    "$TOOLS/weft-runner" --list multi-recv --variant default,sar,mmap || status=1
    "$TOOLS/weft-runner" --list standard,extra || status=1
    # The rest of the cases run on libfabric 2.1, so these cover the newest release as well.
    need_newest_libfabric
    say "without CMA, on libfabric 2.6"
    "$TOOLS/weft-runner" --list standard,extra --variant no-cma --env "LD_LIBRARY_PATH=$NEWEST/lib" || status=1
    return "$status"
}
