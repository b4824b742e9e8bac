# shellcheck shell=bash
# The threaded scenarios under ThreadSanitizer. Arguments: other filters than threads::, races:: and contexts::threads.

# ThreadSanitizer sees only the locks of code that it has instrumented, so the standard library is built too.
need_rust_source() {
    local version
    [ ! -d "$(rustc --print sysroot)/lib/rustlib/src" ] || return 0
    version=$(rustc --version | cut -d' ' -f2)
    need_conda "rust-src-$version" --no-deps "rust-src=$version"
    export __CARGO_TESTS_ONLY_SRC_ROOT=$CACHE/rust-src-$version/lib/rustlib/src/rust/library
}

test_tsan() {
    local host build filter folder=$TARGET/sanitizer-thread status=0
    host=$(rustc -vV | sed -n 's/^host: //p')
    build=(build --target "$host" --target-dir "$folder" -Zbuild-std)
    need_upstream
    need_rust_source
    # The sanitizer's runtime is in the scenarios' program, which exports it to the provider.
    export RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=thread -Clink-arg=-rdynamic" CARGO_PROFILE_DEV_DEBUG=line-tables-only
    fabtests_cargo "${build[@]}" -p weft-scenarios --features sanitizer || die "the scenarios do not build"
    cargo "${build[@]}" -p weft || die "the provider does not build"
    rm -rf "$folder/reports" && mkdir -p "$folder/reports" "$folder/provider"
    cp --remove-destination "$folder/$host/debug/libweft_fi.so" "$folder/provider/libweft_shm-fi.so"
    # Reports go to files, since a scenario may not look at how a peer has ended.
    export TSAN_OPTIONS="log_path=$folder/reports/report suppressions=$ROOT/fabtests/cases/tsan.supp"
    [ $# -gt 0 ] || set -- threads:: races:: contexts::threads
    for filter in "$@"; do
        FI_PROVIDER_PATH=$folder/provider LD_LIBRARY_PATH=$UPSTREAM/lib WEFT_TEST_SLOWNESS=10 \
            "$folder/$host/debug/weft-scenarios" "$filter" || status=1
    done
    ! grep -rh '^SUMMARY' "$folder/reports" || die "ThreadSanitizer has left reports in $folder/reports"
    return "$status"
}
