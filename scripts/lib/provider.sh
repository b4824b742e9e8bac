# shellcheck shell=bash
# Builds the provider and the programs that test it. Source it after setup.sh.

# need_provider NAME...: builds the library and points FI_PROVIDER_PATH at a folder that holds one copy
# for each provider name. They have to be copies, since the dynamic loader merges links to one file.
need_provider() {
    local name copy folder
    folder=$TARGET/providers/$(IFS=+ && echo "$*")
    need_build_tools
    cargo build --release --manifest-path "$ROOT/Cargo.toml" || die "the provider does not build"
    mkdir -p "$folder"
    for name in "$@"; do
        copy=$folder/lib$name-fi.so
        # A new file, so that a process which has the old one mapped is not disturbed.
        cmp -s "$TARGET/release/libweft_fi.so" "$copy" || cp --remove-destination "$TARGET/release/libweft_fi.so" "$copy"
    done
    export FI_PROVIDER_PATH=$folder
}

# Where the programs of the fabtests/ workspace land.
# shellcheck disable=SC2034 # for the scripts that source this file
TOOLS=${CARGO_TARGET_DIR:-$ROOT/fabtests/target}/debug

# Runs cargo in the fabtests/ workspace, against upstream's libfabric 2.1.
fabtests_cargo() {
    need_build_tools
    need_upstream
    (cd "$ROOT/fabtests" && PKG_CONFIG_PATH=$UPSTREAM/lib/pkgconfig LD_LIBRARY_PATH=$UPSTREAM/lib cargo "$@")
}

# Builds $TOOLS/weft-runner, and sets FABTESTS_BIN unless it names an existing build of fabtests.
need_runner() {
    if [ -z "${FABTESTS_BIN:-}" ]; then
        need_upstream
        export FABTESTS_BIN=$UPSTREAM/bin
    fi
    (cd "$ROOT/fabtests" && cargo build -p weft-runner) || die "the runner does not build"
}

# Builds $TOOLS/weft-scenarios. It runs with LD_LIBRARY_PATH at a libfabric 2.x, such as $UPSTREAM/lib.
need_scenarios() {
    fabtests_cargo build -p weft-scenarios || die "the scenarios do not build"
}

# Sets TWO_HOSTS to the program of the benchmark's two-host mode.
need_two_hosts() {
    local source=$ROOT/fabtests/crates/bench/two_hosts.c
    TWO_HOSTS=$TARGET/two_hosts
    [ "$TWO_HOSTS" -nt "$source" ] || need_build_tools
    need_upstream
    [ ! "$TWO_HOSTS" -nt "$source" ] || return 0
    mkdir -p "$TARGET"
    cc -O2 -Wall -Wextra -Werror -isystem "$UPSTREAM/include" -o "$TWO_HOSTS" "$source" -L"$UPSTREAM/lib" -lfabric ||
        die "two_hosts.c does not build"
}

# Sets NEWEST to a prefix with libfabric 2.6.
need_newest_libfabric() {
    need_conda libfabric-2.6 libfabric=2.6.0
    # shellcheck disable=SC2034 # for the scripts that source this file
    NEWEST=$CACHE/libfabric-2.6
}

# pingpong PROVIDER ARGUMENT...: upstream's fi_pingpong between two processes, with the data checked.
pingpong() {
    local port=$((10000 + RANDOM % 20000)) server tries
    local command=(timeout 120 fi_pingpong -p "$1" -e rdm -c "${@:2}")
    "${command[@]}" -B "$port" >/dev/null &
    server=$!
    for ((tries = 0; tries < 200; tries++)); do
        ! grep -qE ":$(printf %04X "$port") [0:]+ 0A" /proc/net/tcp || break
        sleep 0.05
    done
    "${command[@]}" -P "$port" 127.0.0.1 || { kill "$server" 2>/dev/null; die "fi_pingpong's client failed"; }
    wait "$server" || die "fi_pingpong's server failed"
}
