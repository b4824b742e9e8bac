# shellcheck shell=bash
# Type-checks the provider and the tool for aarch64, where C's char is unsigned and long double differs. Nothing is run.

test_aarch64() {
    local triple=aarch64-unknown-linux-gnu headers=$TARGET/aarch64-headers folder
    need_build_tools
    need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    need_conda rust-aarch64 rust=1.94 "rust-std-$triple=1.94"
    # These libraries have the same headers on every architecture. The C library's must be the target's.
    mkdir -p "$headers"
    for folder in rdma infiniband; do ln -sfn "/usr/include/$folder" "$headers/$folder"; done
    env "PATH=$CACHE/rust-aarch64/bin:$PATH" "CARGO_TARGET_DIR=$TARGET/aarch64" PKG_CONFIG_ALLOW_CROSS=1 \
        "BINDGEN_EXTRA_CLANG_ARGS=--sysroot=/usr/aarch64-linux-gnu -I$headers" RUSTFLAGS=-Dwarnings \
        cargo check --workspace --target "$triple"
}
