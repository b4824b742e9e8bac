# shellcheck shell=bash
# Fuzzes the parsers: scripts/test fuzz [SECONDS [TARGET...]], a minute each by default.

FUZZ=$ROOT/fabtests/fuzz

manifest_section() {
    sed -n "/^\[$1\]/,/^\[/{/^\[/!p}" "$ROOT/Cargo.toml"
}

# The provider is a cdylib, which no Rust program can link. This makes a Rust library of it, with its test code.
make_fuzz_provider() {
    local package=$FUZZ/target/provider
    mkdir -p "$package"
    ln -sfn -t "$package" "$ROOT/src" "$ROOT/include"
    sed 's/println!("cargo::rustc-cdylib-link-arg.*/println!("cargo::rustc-cfg=test");/' "$ROOT/build.rs" >"$package/next.rs"
    cmp -s "$package/next.rs" "$package/build.rs" || mv "$package/next.rs" "$package/build.rs"
    cat >"$package/Cargo.toml" <<EOF
[package]
$(manifest_section package | grep -E '^(name|version|edition) ')
[dependencies]
$(manifest_section dependencies; manifest_section dev-dependencies)
[build-dependencies]
$(manifest_section build-dependencies)
[lints.rust]
unused = "allow"
EOF
    cp "$ROOT/Cargo.lock" "$FUZZ/"
}

test_fuzz() {
    local seconds=${1:-60} targets=("${@:2}") target found
    need_build_tools
    export PATH=$PATH:$CACHE/cargo-fuzz/bin
    if ! command -v cargo-fuzz >/dev/null; then
        say "installing cargo-fuzz in $CACHE/cargo-fuzz"
        logged cargo-fuzz cargo install cargo-fuzz --locked --root "$CACHE/cargo-fuzz"
    fi
    make_fuzz_provider
    [ ${#targets[@]} -gt 0 ] || mapfile -t targets < <(cargo fuzz list --fuzz-dir "$FUZZ")
    for target in "${targets[@]}"; do
        found=$FUZZ/target/found/$target
        mkdir -p "$found"
        say "fuzzing $target for $seconds s"
        logged "fuzz-$target" cargo fuzz run --sanitizer none --codegen-units 16 --fuzz-dir "$FUZZ" "$target" \
            "$found" "$FUZZ/corpus/$target" -- -max_total_time="$seconds" -timeout=20 -max_len=1024 \
            -artifact_prefix="$FUZZ/corpus/$target/"
        grep -E '^#[0-9]+\s+DONE' "$CACHE/fuzz-$target.log"
    done
}
