# shellcheck shell=bash
# Some of upstream's fabtests under valgrind's memcheck. Arguments go to the runner.
# Part of the default run.

test_memcheck() {
    need_packages valgrind
    need_provider weft_shm
    need_runner
    "$TOOLS/weft-runner" --list memcheck --variant default,sar,mmap --patience 30 "$@" \
        --wrap "valgrind --quiet --error-exitcode=99 --leak-check=full --errors-for-leak-kinds=definite"
}
