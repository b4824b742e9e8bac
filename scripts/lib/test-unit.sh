# shellcheck shell=bash
# Unit, property and loom tests of the provider, and those of the test tools. Arguments go to cargo test.
# Part of the default run.

test_unit() {
    need_build_tools
    cargo test --workspace "$@"
    [ $# -gt 0 ] || fabtests_cargo test
}
