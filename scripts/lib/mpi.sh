# shellcheck shell=bash
# Installs MPI libraries, and runs jobs whose traffic Weft's counters have to show. Source it after provider.sh.

MPI_OUT=$TARGET/mpi

# Without these, ranks on one host use the library's own shared memory. They yield, since cores may be few.
# shellcheck disable=SC2034 # for the scripts that source this file
{
    MPICH_SETTINGS=(MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_ENABLE_HEAVY_YIELD=1)
    HYDRA_OPTIONS=(-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1)
    HYDRA_TWO_HOSTS=(-launcher rsh -launcher-exec "$ROOT/fabtests/hosts/remote-shell" -hosts "host0:2,host1:2")
    OPEN_MPI_TWO_HOSTS=(--mca plm_rsh_agent "$ROOT/fabtests/hosts/remote-shell" --host "host0:2,host1:2")
    OPEN_MPI_OPTIONS=(--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca coll ^ucc)
    OPEN_MPI_TAGGED=(--mca pml cm --mca mtl ofi --mca btl "self,ofi" --mca osc ^ucx)
    OPEN_MPI_ONE_SIDED=(--mca pml ob1 --mca btl "self,ofi" --mca btl_ofi_mode 2 --mca osc rdma)
}

# Sets MPICH to a prefix with MPICH 5.
need_mpich() {
    need_conda mpich mpich=5
    MPICH=$CACHE/mpich
}

# mpich_cc SOURCE PROGRAM. The package's mpicc wants conda's compiler.
mpich_cc() {
    cc -O2 -Wall -Wextra -Werror -o "$2" "$1" -I"$MPICH/include" -L"$MPICH/lib" -Wl,-rpath,"$MPICH/lib" -lmpi
}

# mpi_job NAME COMMAND...: runs a launcher, with its output in $JOB_LOG. The job has a network of its own with a second
# host, and no rank outlives it.
mpi_job() {
    JOB_LOG=$MPI_OUT/$1.log
    say "$1"
    mkdir -p "$MPI_OUT"
    FI_PROVIDER=weft FI_WEFT_STATS=1 "$ROOT/fabtests/hosts/two-hosts" timeout -k 5 "${WEFT_MPI_PATIENCE:-300}" env "${@:2}" \
        </dev/null >"$JOB_LOG" 2>&1 || job_failed "the job ended with status $?"
}

job_failed() {
    tail -n 40 "$JOB_LOG" >&2
    die "$1; the whole output is in $JOB_LOG"
}

# job_printed PATTERN
job_printed() {
    grep -Em1 "$1" "$JOB_LOG" || job_failed "the job did not print '$1'"
}

# job_counted PATTERN LEAST: the numbers behind PATTERN in Weft's statistics add up to LEAST or more.
job_counted() {
    local total
    total=$({ grep -Eo "weft: $1=[0-9]+" "$JOB_LOG" || true; } | awk -F= '{ sum += $NF } END { print sum + 0 }')
    echo "weft: $1=$total"
    [ "$total" -ge "$2" ] || job_failed "Weft counted $total for '$1', not at least $2"
}

# job_took PATH...: Weft carried messages on each of these paths.
job_took() {
    local path
    for path in "$@"; do job_counted "path=$path messages" 1; done
}

# A rank may have several endpoints. In guests each line starts with its guest's number.
count_ranks() {
    awk -v path="$1" '/weft: provider=/ { pid[$1] = $NF }
        $0 ~ "weft: path=" path " messages=[1-9]" && !seen[$1, pid[$1]]++ { count++ } END { print count + 0 }' "$JOB_LOG"
}

# ranks_took COUNT PATH...: that many ranks sent on each of these paths.
ranks_took() {
    local path
    for path in "${@:2}"; do
        [ "$(count_ranks "$path")" = "$1" ] || job_failed "not $1 ranks took $path"
        job_took "$path"
    done
}

MPI4PY=mpi4py-4.1.2
ONE_SIDED_MODULES=(-i test_rma -i test_win)
# shellcheck disable=SC2034 # for the scripts that source this file
ALL_MODULES=(-i test_p2p -i test_cco -i test_msgzero "${ONE_SIDED_MODULES[@]}")

# mpi4py's wheel serves every MPI library here, and its source distribution has the tests.
need_mpi4py() {
    local prefix=$CACHE/$MPI4PY
    if [ ! -e "$prefix/.complete" ]; then
        install_venv "$prefix" "${MPI4PY/-/==}" --only-binary mpi4py
        logged pip "$prefix/bin/pip" download --no-deps --no-binary mpi4py --dest "$prefix" "${MPI4PY/-/==}"
        tar -xf "$prefix/$MPI4PY.tar.gz" -C "$prefix" --strip-components=1 "$MPI4PY/test"
        touch "$prefix/.complete"
    fi
    # shellcheck disable=SC2034 # for the scripts that source this file
    MPI4PY_TESTS=("$prefix/bin/python" "$prefix/test/main.py" --quiet --no-numpy)
}

# mpi4py_passed TESTS [SKIPPED]: the ranks write their lines in pieces, which mix. A failure shows in the job's status.
mpi4py_passed() {
    local skipped
    job_printed "Ran $1 tests"
    skipped=$({ grep -Eo 'skipped=[0-9]+' "$JOB_LOG" || true; } | sort -u)
    [ "$skipped" = "${2:+skipped=$2}" ] || job_failed "the job was to skip ${2:-no} tests, and says '$skipped'"
    job_counted 'path=inline messages' "$1"
}

# run_parts SUITE PART...: runs each function SUITE_PART in a process of its own, so that all run whatever fails.
run_parts() {
    local suite=$1 part failed=()
    if [ $# = 2 ]; then
        declare -F "${suite}_${2//-/_}" >/dev/null || die "there is no part '$2'"
        need_packages iproute2
        need_provider weft
        "${suite}_${2//-/_}"
        return
    fi
    for part in "${@:2}"; do scripts/test "$suite" "$part" || failed+=("$part"); done
    [ ${#failed[@]} = 0 ] || die "failed: ${failed[*]}"
}
