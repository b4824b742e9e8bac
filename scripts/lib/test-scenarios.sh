# shellcheck shell=bash
# Our own scenarios on weft_shm, as this user and as an ordinary one. Arguments go to the program; try --help.
# Part of the default run.

# Runs the scenarios as "nobody", from copies, since that user may not be able to reach the originals.
scenarios_as_nobody() (
    local copies
    copies=$(mktemp -d)
    trap 'rm -rf "$copies"' EXIT
    cp -L "$TOOLS/weft-scenarios" "$FI_PROVIDER_PATH"/*-fi.so "$UPSTREAM/lib/libfabric.so.1" "$copies"
    chmod -R a+rX "$copies"
    cd "$copies" || exit
    FI_PROVIDER_PATH=$copies LD_LIBRARY_PATH=$copies \
        setpriv --reuid nobody --regid nogroup --clear-groups ./weft-scenarios "$@"
)

test_scenarios() {
    need_provider "${WEFT_TEST_PROVIDER:-weft_shm}"
    need_scenarios
    # The usual limit. The scenario with 1,024 peers raises it.
    ulimit -S -n 1024
    local status=0
    LD_LIBRARY_PATH=$UPSTREAM/lib "$TOOLS/weft-scenarios" "$@" || status=1
    if [ "$(id -u)" = 0 ]; then
        say "as an ordinary user"
        scenarios_as_nobody "$@" || status=1
    fi
    return "$status"
}
