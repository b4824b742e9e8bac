# shellcheck shell=bash
# fi_ubertest on weft_shm, with upstream's two configurations for shm. It takes four minutes.

test_ubertest() {
    need_provider weft_shm
    need_runner
    "$TOOLS/weft-runner" --list ubertest "$@"
}
