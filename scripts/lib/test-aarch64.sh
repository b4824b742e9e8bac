# shellcheck shell=bash
# Links the provider and the tool for aarch64, and runs the unit tests and fi_multi_recv under QEMU's user mode.

# shellcheck source=scripts/lib/expect.sh
. "$ROOT/scripts/lib/expect.sh"

ARM=$CACHE/libfabric-aarch64
EMULATOR=(qemu-aarch64 -L /usr/aarch64-linux-gnu -E "LD_LIBRARY_PATH=$ARM/lib")

# libfabric with the one provider that it insists on, and one program of its fabtests.
build_arm_fabtests() {
    local options=(--host=aarch64-linux-gnu --disable-dependency-tracking CFLAGS=-O0)
    rm -rf "$ARM"
    unpack_libfabric "$ARM/source"
    cd "$ARM/source" && ./autogen.sh && ./configure "${options[@]}" --prefix="$ARM" --disable-static --enable-only --enable-udp &&
        make -j"$(nproc)" install && cd fabtests && ./autogen.sh &&
        ./configure "${options[@]}" --with-libfabric="$ARM" --disable-{efa,lpp,shared} &&
        make -j"$(nproc)" functional/fi_multi_recv && cp functional/fi_multi_recv "$ARM"
}

# Both sides, in a network of their own. The client starts once the server listens.
arm_multi_recv() {
    # shellcheck disable=SC2016 # the inner shell expands them
    fabtests/hosts/two-hosts timeout 300 bash -c '"$@" & until grep -q " 0A " /proc/net/tcp; do sleep 0.1; done; "$@" 127.0.0.1 && wait $!' - \
        "${EMULATOR[@]}" "$ARM/fi_multi_recv" -p "$1" -e rdm -v -E -s 127.0.0.1
}

test_aarch64() {
    local triple=aarch64-unknown-linux-gnu
    need_build_tools
    need_upstream
    need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user iproute2
    need_conda rust-aarch64 rust=1.94 "rust-std-$triple=1.94"
    [ -x "$ARM/fi_multi_recv" ] || (logged arm-fabtests build_arm_fabtests)

    # rdma-core's headers are the same on every architecture, so the host's serve.
    export PATH=$CACHE/rust-aarch64/bin:$PATH CARGO_TARGET_DIR=$TARGET/aarch64 PKG_CONFIG_ALLOW_CROSS=1 \
        PKG_CONFIG_LIBDIR=$ARM/lib/pkgconfig BINDGEN_EXTRA_CLANG_ARGS="--sysroot=/usr/aarch64-linux-gnu -idirafter /usr/include" \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="-Dwarnings -Clink-arg=-Wl,-rpath-link,$ARM/lib" \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="${EMULATOR[*]}"
    cargo build --workspace --target $triple
    export FI_PROVIDER_PATH=$CARGO_TARGET_DIR/providers FI_WEFT_STATS=1
    install -D "$CARGO_TARGET_DIR/$triple/debug/libweft_fi.so" "$FI_PROVIDER_PATH/libweft-fi.so"
    ends 0 arm_multi_recv weft
    printed '^weft: path=(inline|inject) messages=[1-9]'
    FI_WEFT_TRANSPORTS=tcp FI_WEFT_AUTH_KEY=a-key-for-the-test ends 0 arm_multi_recv weft
    printed '^weft: path=tcp messages=[1-9]'
    unset FI_WEFT_STATS
    say "NOT RUN: the tests of the registration cache and of pages that go back, since QEMU has no userfaultfd or MADV_REMOVE"
    say "NOT RUN: the loom models and the collectives' plans, which are the same on every processor and take minutes here"
    WEFT_SEEDS=0..20 cargo test --workspace --target $triple -- --skip={verbs::cache::,no_pages,pages_go_back,::models::,every_kind_gives}
}
