# shellcheck shell=bash
# Unit, property and loom tests of the provider, and the runner's own. Arguments go to cargo test.
# Part of the default run.

test_unit() {
    need_build_tools
    cargo test "$@"
    [ $# -gt 0 ] || (cd fabtests && cargo test -p weft-runner)
}
