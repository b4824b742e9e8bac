# shellcheck shell=bash
# One build of the library on the system's libfabric, on 2.1 and on 2.6.
# Part of the default run.

test_versions() {
    need_provider weft_shm
    need_upstream
    need_newest_libfabric
    # The system's programs ask for the oldest interface, so every release can serve them.
    local libraries
    for libraries in "" "$UPSTREAM/lib" "$NEWEST/lib"; do
        say "$(LD_LIBRARY_PATH=$libraries fi_info --version | grep '^libfabric:')"
        LD_LIBRARY_PATH=$libraries pingpong weft_shm -m msg -I 10 -S all >/dev/null
        LD_LIBRARY_PATH=$libraries pingpong weft_shm -m tagged -I 10 -S all | tail -n 1
    done
    # Only the newest release has all the attributes of 2.x.
    need_scenarios
    LD_LIBRARY_PATH=$NEWEST/lib "$TOOLS/weft-scenarios" newer_domain_attributes
}
