# shellcheck shell=bash
# MPICH's own suite, oneCCL and MVAPICH over Weft. Arguments pick parts: suite-shm suite-tcp suite-verbs oneccl mvapich.
#
# WEFT_CASES, a regular expression, picks cases of the suite.

# shellcheck source=scripts/lib/mpi.sh
. "$ROOT/scripts/lib/mpi.sh"

MPICH_ARCHIVE=pool/main/m/mpich/mpich_4.3.0+really4.2.1.orig.tar.xz
MPICH_SHA256=336c6609d6f9f5b6a668d9d8654f26eb381552de08ff853f41e6af27f5a99b9f
SUITE_FOLDERS=(pt2pt rma coll comm spawn part threads/{pt2pt,comm,coll,rma,spawn,part})
LEAST_CASES=300
# These take a minute or more when ranks share a core.
LONG_CASES='contention_putget|large_acc_flush_local|atomic_rmw_gacc|rma_contig .*=10000'

# The lines of the suite's lists, each behind its folder, that have at most four ranks. Left out are those that the
# suite expects to fail, judges in another way, or marks as needing gigabytes or minutes.
list_cases() {
    local folder
    for folder in "${SUITE_FOLDERS[@]}"; do
        awk -v folder="$folder" '/^[a-zA-Z]/ && $2 <= 4 && !/ (xfail|resultTest|mem|timeLimit)=/ { $1 = $1; print folder, $0 }' \
            "$MPICH_SUITE/$folder/testlist"
    done
}

build_mpich_suite() {
    local folder
    cd "$MPICH_SUITE" && export MPICH_CC=cc &&
        ./configure --with-mpi="$MPICH" --disable-{fortran,cxx,dtpools,shared,dependency-tracking} CFLAGS=-O0 &&
        make -j"$(nproc)" -C dtpools && make -j"$(nproc)" -C util || return
    list_cases >cases
    for folder in "${SUITE_FOLDERS[@]}"; do
        awk -v folder="$folder" '$1 == folder { print $2 }' cases | sort -u | xargs make -j"$(nproc)" -C "$folder" || return
    done
}

# Sets MPICH_SUITE to the test folder of MPICH's source, with the list `cases` and its programs.
need_mpich_suite() {
    MPICH_SUITE=$CACHE/mpich-tests
    need_mpich
    mkdir -p "$MPI_OUT"
    [ ! -e "$MPICH_SUITE/.complete" ] || return 0
    say "building MPICH's tests in $MPICH_SUITE (about three minutes, once)"
    download_from_debian "$MPICH_ARCHIVE" "$MPICH_SHA256" "$CACHE/mpich.tar.xz"
    rm -rf "$MPICH_SUITE" && mkdir -p "$MPICH_SUITE"
    tar -xf "$CACHE/mpich.tar.xz" -C "$MPICH_SUITE" --strip-components=3 --wildcards '*/test/mpi'
    (logged mpich-suite build_mpich_suite)
    touch "$MPICH_SUITE/.complete"
}

chosen_cases() {
    grep -E -- "${WEFT_CASES:-}" "$MPICH_SUITE/cases" | grep -Ev "$LONG_CASES"
}

# run_cases TRANSPORT FILE PATHS LEAST LAUNCHER'S OPTION...
run_cases() {
    fabtests/hosts/two-hosts env "${MPICH_SETTINGS[@]}" "FI_WEFT_TRANSPORTS=$1" fabtests/mpi/run-suite "$MPICH_SUITE" \
        "${@:2:3}" "$MPICH/bin/mpiexec" "${@:5}"
}

# suite_on TRANSPORT PATHS LAUNCHER'S OPTION...
suite_on() {
    need_mpich_suite
    local least=$LEAST_CASES
    [ -z "${WEFT_CASES:-}" ] || least=1
    chosen_cases >"$MPI_OUT/suite-$1.cases"
    run_cases "$1" "$MPI_OUT/suite-$1.cases" "$2" "$least" "${@:3}"
}

# Its threads keep more operations waiting than a queue holds, in an order that differs from run to run.
repeated_case() {
    local -r line='threads/pt2pt mt_issendirecv 2 arg=-iter=1024 arg=-count=1'
    for _ in {1..20}; do echo "$line"; done >"$MPI_OUT/repeated.cases"
    run_cases shm "$MPI_OUT/repeated.cases" inline 20 "${HYDRA_OPTIONS[@]}"
}

clients_suite_shm() {
    need_mpich_suite
    [ -n "${WEFT_CASES:-}" ] || repeated_case
    suite_on shm 'inline|inject|cma|sar|mmap' "${HYDRA_OPTIONS[@]}"
}

clients_suite_tcp() {
    suite_on tcp tcp -launcher rsh -launcher-exec "$ROOT/fabtests/hosts/remote-shell" -hosts host0,host1
}

# Every tenth case of two ranks, since each takes many seconds under emulation. Two that would take minutes are left out.
clients_suite_verbs() {
    need_mpich_suite
    chosen_cases | awk '$3 == 2 && count++ % 10 == 0 && !/iter=64 arg=-count=4194304|dup_leak_test/' >"$MPI_OUT/suite-verbs.cases"
    scripts/vm -c 2 -m 4096 -t 3600 env "${MPICH_SETTINGS[@]}" FI_WEFT_TRANSPORTS=verbs WEFT_TEST_SLOWNESS=4 fabtests/mpi/run-suite \
        "$MPICH_SUITE" "$MPI_OUT/suite-verbs.cases" 'verbs_send|verbs_rdma' 1 "$MPICH/bin/mpiexec" "${HYDRA_OPTIONS[@]}"
}

clients_oneccl() {
    local prefix=$CACHE/oneccl
    need_packages libhwloc-dev
    if [ ! -e "$prefix/.complete" ]; then
        install_venv "$prefix" oneccl-cpu-devel==2022.2.0 intel-cmplr-lib-rt==2026.2.1 --no-deps
        touch "$prefix/.complete"
    fi
    need_newest_libfabric
    mkdir -p "$MPI_OUT"
    c++ -Wall -Wextra -Werror -isystem "$prefix/include" -o "$MPI_OUT/oneccl" fabtests/mpi/oneccl.cpp "$prefix/lib/ccl/cpu/lib/libccl.a" \
        -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lintlc -lsvml -limf -lirng -lhwloc -ldl -lpthread
    mpi_job oneccl "LD_LIBRARY_PATH=$NEWEST/lib" CCL_ATL_TRANSPORT=ofi CCL_PROCESS_LAUNCHER=none "$MPI_OUT/oneccl"
    job_printed '^2 ranks passed'
    job_took inline cma
}

clients_mvapich() {
    local prefix=$CACHE/mvapich
    need_conda mvapich mvapich=4.1
    need_mpi4py
    # It has MPICH's binary interface, under another name than mpi4py's wheel asks for.
    ln -sf libmpi.so.0 "$prefix/lib/libmpi.so.12"
    mpi_job mvapich-mpi4py "${MPICH_SETTINGS[@]}" "LD_LIBRARY_PATH=$prefix/lib" MPI4PY_MPIABI=mpich \
        "$prefix/bin/mpiexec" "${HYDRA_OPTIONS[@]}" -n 2 "${MPI4PY_TESTS[@]}" "${ALL_MODULES[@]}"
    # mpi4py skips one test on MVAPICH.
    mpi4py_passed 861 1
}

test_clients() {
    [ $# -gt 0 ] || set -- suite-shm suite-tcp suite-verbs oneccl mvapich
    run_parts clients "$@"
}
