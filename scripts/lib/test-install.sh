# shellcheck shell=bash
# scripts/install into a prefix and into a scratch copy of the system; the exports, the drop-ins and the examples.
# Part of the default run.

# shellcheck source=scripts/lib/expect.sh
. "$ROOT/scripts/lib/expect.sh"

files_under() {
    (cd "$1" && find . -type f | LC_ALL=C sort | xargs)
}

install_into_prefix() {
    local prefix=$1 shown="./bin/weft ./include/rdma/fi_ext_weft.h"
    scripts/install --prefix "$prefix" >/dev/null
    same "the list of installed files" "$shown $(echo ./lib/libfabric/libweft{,_shm,_verbs}-fi.so) \
./share/man/man7/fi_weft.7 ./share/weft-installed.txt" "$(files_under "$prefix")"
    same "the list of exports" fi_prov_ini "$(nm -D --defined-only -j "$prefix/lib/libfabric/libweft-fi.so")"
    same "the list of symbols" "" "$(nm "$prefix"/lib/libfabric/*.so "$prefix/bin/weft" 2>/dev/null | grep -E '^[0-9a-f ]{16} ')"
    same "groff's list of warnings" "" "$(groff -man -ww -z "$prefix/share/man/man7/fi_weft.7" 2>&1)"
}

install_examples() {
    cc -Wall -Wextra -Werror -Wno-unused-parameter -o "$SCRATCH/flush" docs/examples/flush.c -I "$1/include" -lfabric
    ends 0 timeout 60 "$SCRATCH/flush"
    printed 'add up to 499500$'
    cc -Wall -Wextra -Werror -Wno-unused-parameter -o "$SCRATCH/mapped" docs/examples/mapped.c -I "$1/include" -lfabric
    ends 0 timeout 60 "$SCRATCH/mapped"
    printed 'from 999 to 1000$'
    fabtests_cargo build -p weft-example
    ends 0 env "LD_LIBRARY_PATH=$UPSTREAM/lib" timeout 60 "$TOOLS/weft-example"
    printed '^tag 42: hello, Weft$'
}

# Upstream's shm has no statistics, and its verbs lacks this parameter.
install_drop_ins() {
    local libraries
    scripts/install --prefix "$1" --no-build --drop-in >/dev/null
    for libraries in "" "$UPSTREAM/lib" "$NEWEST/lib"; do
        ends 0 env "LD_LIBRARY_PATH=$libraries" FI_SHM_TX_SIZE=77 FI_SHM_RX_SIZE=2K fi_info -p shm -v
        printed 'protocol: FI_PROTO_SHM' 'addr_format: FI_ADDR_STR' 'src_addr: fi_shm://' ' size: 77$' ' size: 2048$'
        ends 0 env "LD_LIBRARY_PATH=$libraries" fi_info -g verbs
        printed FI_VERBS_UNEXPECTED_BUDGET
        FI_SHM_STATS=1 FI_SHM_DISABLE_CMA=1 FI_SHM_SAR_THRESHOLD=4M LD_LIBRARY_PATH=$libraries \
            ends 0 pingpong shm -m tagged -I 5 -S 1048576
        printed '^weft: provider=shm ' '^weft: path=sar messages=[1-9]' '^weft: fallbacks=[1-9][0-9]* because'
    done
}

install_removal() {
    local prefix=$1
    touch "$prefix/bin/another-program"
    ends 0 scripts/install --prefix "$prefix" --uninstall
    same "what is left after removal" $'.\n./bin\n./bin/another-program' "$(cd "$prefix" && find . | sort)"
    ends 1 scripts/install --prefix "$prefix" --uninstall
    printed 'nothing is installed'

    mkdir -p "$prefix/lib/libfabric"
    echo "another provider" >"$prefix/lib/libfabric/libshm-fi.so"
    ends 1 scripts/install --prefix "$prefix" --no-build --drop-in
    printed 'libshm-fi.so is there'
    same "what a refused run leaves" "./bin/another-program ./lib/libfabric/libshm-fi.so" "$(files_under "$prefix")"
    ends 1 scripts/install --prefix
    ends 1 scripts/install --prefix "$SCRATCH/a:b"
}

test_install() {
    local step
    need_build_tools
    need_packages groff-base man-db iproute2
    need_upstream
    need_newest_libfabric
    need_scratch
    export FI_PROVIDER_PATH="$SCRATCH/a prefix/lib/libfabric"
    for step in into_prefix examples drop_ins removal; do
        say "${step//_/ }"
        "install_$step" "$SCRATCH/a prefix"
    done
    say "with no prefix"
    as_root env "CARGO_TARGET_DIR=$TARGET" fabtests/install/scratch-system \
        fabtests/install/system-route "$UPSTREAM" script "$ROOT"
}
