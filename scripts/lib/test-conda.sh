# shellcheck shell=bash
# scripts/demo and scripts/install with no apt, no system headers and no system compiler: conda-forge's packages alone.

# shellcheck source=scripts/lib/expect.sh
. "$ROOT/scripts/lib/expect.sh"

# bare COMMAND...: with the shell's everyday programs, and with the system's headers, libfabric and libclang hidden.
bare() {
    # shellcheck disable=SC2016 # the inner shell expands them
    unshare --map-root-user --mount bash -ec '
        for folder in /usr/include /usr/lib/gcc /usr/lib/llvm*; do [ ! -d "$folder" ] || mount -t tmpfs tmpfs "$folder"; done
        for file in /usr/lib/*/lib{fabric,clang}*.so*; do [ ! -f "$file" ] || mount --bind /dev/null "$file"; done
        exec env -i "$@"' - "HOME=$HOME" "CARGO_HOME=${CARGO_HOME:-$HOME/.cargo}" "PATH=$SCRATCH/bin" "CARGO_TARGET_DIR=$TARGET/conda" "$@"
}

activated() {
    bare "$(command -v micromamba)" run -p "$CACHE/conda-build" "$@"
}

test_conda() {
    local program
    need_conda conda-build rust c-compiler pkg-config clang libclang libfabric=1.22 rdma-core libnl
    need_scratch
    cargo fetch --locked
    mkdir "$SCRATCH/bin"
    for program in $(dpkg-query -L coreutils bash dash grep sed diffutils | grep -E '^(/usr)?/bin/'); do ln -sf "$program" "$SCRATCH/bin"; done

    for program in demo install; do
        ends 1 bare "scripts/$program"
        printed '^error: these are missing' '^  a C compiler$' '^  pkg-config$' '^  the headers of libfabric' '^  the headers of rdma-core$' '^  cargo'
    done
    ends 0 activated scripts/install --prefix "$SCRATCH/prefix"
    ends 0 activated scripts/demo
    printed '^1m +100 '
    ends 0 activated env FI_PROVIDER=weft "FI_PROVIDER_PATH=$SCRATCH/prefix/lib/libfabric" "$SCRATCH/prefix/bin/weft" doctor \
        --libfabric "$CACHE/conda-build/lib/libfabric.so.1"
    printed '^ok +transfer'
}
