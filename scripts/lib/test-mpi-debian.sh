# shellcheck shell=bash
# Short jobs under Debian's Open MPI and libfabric, on the tagged and the one-sided path.
# Part of the default run.

# shellcheck source=scripts/lib/mpi.sh
. "$ROOT/scripts/lib/mpi.sh"

test_mpi_debian() {
    local program launch=(mpiexec.openmpi "${OPEN_MPI_OPTIONS[@]}")
    need_packages openmpi-bin libopenmpi-dev iproute2
    need_provider weft
    mkdir -p "$MPI_OUT"
    for program in traffic atomics backlog; do
        mpicc.openmpi -O2 -Wall -Wextra -Werror -o "$MPI_OUT/debian-$program" "fabtests/mpi/$program.c"
    done

    mpi_job debian-tagged "${launch[@]}" "${OPEN_MPI_TAGGED[@]}" -n 3 "$MPI_OUT/debian-traffic"
    job_printed '^3 ranks passed'
    job_took inline inject cma

    mpi_job debian-two-hosts "${launch[@]}" "${OPEN_MPI_TWO_HOSTS[@]}" "${OPEN_MPI_TAGGED[@]}" -n 4 "$MPI_OUT/debian-traffic"
    job_printed '^4 ranks passed'
    ranks_took 4 inline cma tcp

    mpi_job debian-no-cma FI_WEFT_DISABLE_CMA=1 "${launch[@]}" "${OPEN_MPI_TAGGED[@]}" -n 2 "$MPI_OUT/debian-traffic"
    job_printed '^2 ranks passed'
    job_took sar mmap

    mpi_job debian-backlog "${launch[@]}" "${OPEN_MPI_TAGGED[@]}" -n 2 "$MPI_OUT/debian-backlog" "$MPI_OUT/posted"
    job_printed '^2 ranks passed'
    job_counted 'path=[a-z]+ messages' 88000

    # Open MPI 4.1 crashes in its own btl/ofi on a compare-and-swap, over upstream's sockets provider too.
    mpi_job debian-one-sided "${launch[@]}" "${OPEN_MPI_ONE_SIDED[@]}" -n 2 "$MPI_OUT/debian-atomics" --no-swap
    job_printed '^2 ranks passed'
    # Rank 1's fetch-and-adds. Open MPI accumulates by get and put.
    job_counted atomics 100
}
