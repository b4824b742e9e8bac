# shellcheck shell=bash
# MPICH 5, Open MPI 5 and Intel MPI over Weft. Arguments pick parts: mpich drop-in openmpi intel hosts guests.

# shellcheck source=scripts/lib/mpi.sh
. "$ROOT/scripts/lib/mpi.sh"

need_intel_mpi() {
    INTEL=$CACHE/intel-mpi
    [ ! -e "$INTEL/.complete" ] || return 0
    install_venv "$INTEL" 'impi-rt==2021.19.*'
    touch "$INTEL/.complete"
}

need_mpich_programs() {
    local program
    need_mpich
    mkdir -p "$MPI_OUT"
    for program in traffic atomics backlog; do mpich_cc "fabtests/mpi/$program.c" "$MPI_OUT/mpich-$program"; done
}

mpi_mpich() {
    need_mpich_programs
    need_mpi4py
    local launch=("${MPICH_SETTINGS[@]}" "LD_LIBRARY_PATH=$MPICH/lib" "$MPICH/bin/mpiexec" "${HYDRA_OPTIONS[@]}" -n 2)

    mpi_job mpich-traffic "${launch[@]}" "$MPI_OUT/mpich-traffic"
    job_printed '^2 ranks passed'
    job_took inline inject cma

    mpi_job mpich-atomics "${launch[@]}" "$MPI_OUT/mpich-atomics"
    job_printed '^2 ranks passed'
    # MPICH emulates compare-and-swap with messages, over upstream's shm too.
    job_counted atomics 400

    mpi_job mpich-backlog "${launch[@]}" "$MPI_OUT/mpich-backlog" "$MPI_OUT/posted"
    job_printed '^2 ranks passed'
    job_counted 'path=[a-z]+ messages' 88000

    mpi_job mpich-mpi4py "${launch[@]}" "${MPI4PY_TESTS[@]}" "${ALL_MODULES[@]}"
    mpi4py_passed 861
}

# Upstream's shm would print no statistics.
mpi_drop_in() {
    need_provider shm
    need_mpich
    need_mpi4py
    mpi_job drop-in-mpi4py FI_PROVIDER=shm FI_SHM_STATS=1 "${MPICH_SETTINGS[@]}" "LD_LIBRARY_PATH=$MPICH/lib" \
        "$MPICH/bin/mpiexec" "${HYDRA_OPTIONS[@]}" -n 2 "${MPI4PY_TESTS[@]}" "${ALL_MODULES[@]}"
    mpi4py_passed 861
}

mpi_openmpi() {
    need_conda openmpi openmpi=5
    need_mpi4py
    local prefix=$CACHE/openmpi
    local launch=("LD_LIBRARY_PATH=$prefix/lib" "$prefix/bin/mpiexec" "${OPEN_MPI_OPTIONS[@]}" -n 2)

    mpi_job openmpi-tagged "${launch[@]}" "${OPEN_MPI_TAGGED[@]}" "${MPI4PY_TESTS[@]}" "${ALL_MODULES[@]}"
    # mpi4py skips empty reductions on every Open MPI.
    mpi4py_passed 861 2

    mpi_job openmpi-one-sided "${launch[@]}" "${OPEN_MPI_ONE_SIDED[@]}" "${MPI4PY_TESTS[@]}" "${ONE_SIDED_MODULES[@]}"
    # osc/rdma has no shared windows. With osc/sm allowed, other windows would bypass the provider too.
    mpi4py_passed 150 24
    job_counted atomics 1
}

mpi_intel() {
    local benchmark
    need_intel_mpi
    for benchmark in IMB-MPI1 IMB-RMA; do
        mpi_job "intel-$benchmark" I_MPI_FABRICS=ofi "I_MPI_ROOT=$INTEL" "LD_LIBRARY_PATH=$INTEL/lib" \
            "$INTEL/bin/mpiexec" "${HYDRA_OPTIONS[@]}" -n 2 "$INTEL/bin/$benchmark" -iter 10 -msglog 0:22
        job_printed 'All processes entering MPI_Finalize'
        echo "$(grep -c '^# Benchmarking' "$JOB_LOG") benchmarks ran"
        job_took inline inject cma
    done
}

mpi_hosts() {
    need_mpich_programs
    need_conda openmpi openmpi=5
    local program prefix=$CACHE/openmpi mpich=("$MPICH/bin/mpiexec" "${HYDRA_TWO_HOSTS[@]}" -n 4)
    for program in traffic atomics; do
        mpi_job "hosts-mpich-$program" "${MPICH_SETTINGS[@]}" "${mpich[@]}" "$MPI_OUT/mpich-$program"
        job_printed '^4 ranks passed'
        job_took inline tcp
    done

    # As installed, with nothing named. MPICH then prefers upstream's sockets, which cannot cope with a container's bridge.
    need_provider weft weft_shm weft_verbs
    mpi_job hosts-mpich-unnamed -u FI_PROVIDER "${MPICH_SETTINGS[@]}" \
        sh -c 'ip link delete docker0 && on-peer ip link delete docker0 && exec "$@"' - "${mpich[@]}" "$MPI_OUT/mpich-traffic"
    job_printed '^4 ranks passed'
    # Its next choice has to be weft, and not weft_shm.
    mpi_job hosts-mpich-no-sockets FI_PROVIDER=^sockets "${MPICH_SETTINGS[@]}" "${mpich[@]}" "$MPI_OUT/mpich-traffic"
    job_printed '^4 ranks passed'
    ranks_took 4 inline tcp

    cc -O2 -Wall -Wextra -Werror -o "$MPI_OUT/openmpi-traffic" fabtests/mpi/traffic.c -I"$prefix/include" -L"$prefix/lib" \
        -Wl,-rpath,"$prefix/lib" -lmpi
    mpi_job hosts-openmpi "$prefix/bin/mpiexec" "${OPEN_MPI_OPTIONS[@]}" "${OPEN_MPI_TWO_HOSTS[@]}" "${OPEN_MPI_TAGGED[@]}" \
        -n 4 "$MPI_OUT/openmpi-traffic"
    job_printed '^4 ranks passed'
    ranks_took 4 inline cma tcp
}

# guests_job NAME COMMAND...
guests_job() {
    say "$1"
    JOB_LOG=$MPI_OUT/$1.log
    scripts/vm -n 2 -t 600 env FI_PROVIDER=weft FI_WEFT_STATS=1 FI_LOG_LEVEL=warn FI_LOG_PROV=weft "${MPICH_SETTINGS[@]}" \
        fabtests/mpi/across-guests "$MPICH/bin/mpiexec" "${@:2}" >"$JOB_LOG" 2>&1 || job_failed "the job ended with status $?"
    job_printed '4 ranks passed'
}

# Every rank has a neighbour on its own guest and two on the other.
mpi_guests() {
    need_mpich_programs
    guests_job guests-traffic "$MPI_OUT/mpich-traffic"
    ranks_took 4 inline cma verbs_send verbs_rdma

    guests_job guests-atomics "$MPI_OUT/mpich-atomics"
    job_counted atomics 800
    job_took inline verbs_send

    # The last rank finds no device.
    # shellcheck disable=SC2016 # each rank expands them
    guests_job guests-all-transports sh -c '[ "$PMI_RANK" != 3 ] || export FI_WEFT_DEVICE_NAME=absent; exec "$0"' "$MPI_OUT/mpich-traffic"
    ranks_took 4 inline cma
    ranks_took 3 verbs_send verbs_rdma tcp
    job_printed 'the peer at .* is reached by TCP, which is slower'
    job_printed 'weft: tcp_instead_of_verbs peer='
}

test_mpi() {
    [ $# -gt 0 ] || set -- mpich drop-in openmpi intel hosts guests
    run_parts mpi "$@"
}
