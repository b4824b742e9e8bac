# shellcheck shell=bash
# weft status, on jobs of Debian's Open MPI that really hang.
# Part of the default run.

# shellcheck source=scripts/lib/mpi.sh
. "$ROOT/scripts/lib/mpi.sh"

# hang HOW [LAUNCHER'S OPTION...]. No parameter of Weft's is set, but for the flood's budget.
hang() {
    mpi_job "status-$1${2:+-hosts}" -u FI_WEFT_STATS "$ROOT/fabtests/mpi/look-into" "$TARGET/release/weft" \
        mpiexec.openmpi "${OPEN_MPI_OPTIONS[@]}" "${OPEN_MPI_TAGGED[@]}" "${@:2}" -n 2 "$MPI_OUT/debian-hang" "$1"
    job_printed '^both: status 0'
}

json_holds() {
    sed -n 's/^json: {/{/p' "$JOB_LOG" | jq -e "$1" >/dev/null || job_failed "the JSON does not have $1"
}

test_status() {
    local apart=(--mca plm_rsh_agent "$ROOT/fabtests/hosts/remote-shell" --host "host0,host1")
    need_packages openmpi-bin libopenmpi-dev iproute2 jq
    need_provider weft
    cargo build --release --workspace
    mkdir -p "$MPI_OUT"
    mpicc.openmpi -O2 -Wall -Wextra -Werror -o "$MPI_OUT/debian-hang" fabtests/mpi/hang.c

    hang tag
    job_printed '^one: RANK1 waits for tag 0x2b from RANK0, but RANK0 has sent tag 0x2a, which no receive matches\.$'
    job_printed '^one: +unexpected: tag 0x2a from RANK0, 8 bytes'
    job_printed '^one: +peer RANK0 .*: shm, up'
    json_holds '.processes[1].endpoints | any(.tagged.posted == 1 and .tagged.oldest_unexpected[0].tag == "0x2a")'
    json_holds '.processes[0].endpoints | any(.paths.inline.messages > 0 and .seconds_since_progress < 1)'
    [ "$(grep -c '^watch: {.*"finding"' "$JOB_LOG")" -ge 2 ] || job_failed "--watch did not look again"
    job_printed '^shell: process [0-9]+ cannot be shown: it has no enabled endpoint'
    job_printed '^shell: status 1'
    if [ "$(id -u)" = 0 ]; then
        job_printed '^stranger: process RANK1 cannot be shown: it belongs to another user'
    else
        echo "NOT RUN: the refusal of another user, which needs root"
    fi

    hang stopped
    job_printed '^one: RANK1 waits for RANK0, which is stopped and has made no call for [0-9]+ s\.$'
    json_holds '.processes[0].stopped'

    hang computing
    job_printed '^one: RANK1 waits for RANK0, which has made no call for [0-9]+ s\.$'
    job_printed '^one: +peer RANK0 .* 1 open, of which the first send, of 4194304 bytes with tag 0x2a, waits for'

    FI_WEFT_UNEXPECTED_BUDGET=4M hang flood
    job_printed '^both: RANK0 floods RANK1, which has [0-9]{3,} messages with no receive and has used up its unexpected_budget\.$'
    job_printed '^one: +limits reached: unexpected_budget'

    hang flowing
    job_printed '^both: RANK0 is not stuck: its messages are flowing\.$'

    hang stopped "${apart[@]}"
    job_printed '^both: RANK1 waits for RANK0, which is stopped'
    job_printed '^one: +peer RANK0 at 10\.78\.0\.1:[0-9]+ .*: tcp, up'
}
