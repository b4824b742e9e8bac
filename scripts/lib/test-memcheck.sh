# shellcheck shell=bash
# Some of upstream's fabtests, and of our scenarios, under valgrind's memcheck. Arguments go to the runner.

test_memcheck() {
    local scenario memcheck=(valgrind --quiet --error-exitcode=99 --leak-check=full --show-leak-kinds=definite
        --errors-for-leak-kinds=definite --suppressions=fabtests/cases/memcheck.supp)
    need_packages valgrind
    need_provider weft_shm
    need_runner
    "$TOOLS/weft-runner" --list memcheck --variant default,sar,mmap --patience 30 "$@" --wrap "${memcheck[*]}"
    [ $# = 0 ] || return 0

    need_scenarios
    for scenario in limits::a_thousand_rounds_of_open_and_close_leak_nothing \
        flush::cancelled_sends_end_exactly_once::neighbour::one; do
        say "$scenario"
        FI_PROVIDER=weft_shm WEFT_TEST_SLOWNESS=10 LD_LIBRARY_PATH=$UPSTREAM/lib \
            timeout 900 "${memcheck[@]}" --fair-sched=yes "$TOOLS/weft-scenarios" --run-scenario "$scenario"
    done
}
