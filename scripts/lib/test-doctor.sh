# shellcheck shell=bash
# weft doctor, on a sound set-up and on broken ones. With the argument "guest": under Yama, and on an RDMA device.
# Part of the default run.

# shellcheck source=scripts/lib/expect.sh
. "$ROOT/scripts/lib/expect.sh"

doctor_sound() {
    ends 0 "${DOCTOR[@]}"
    printed '^ok +libfabric +1\.17 at /' "^ok +provider +weft .* from ${FI_PROVIDER_PATH%+*}.*/libweft-fi.so" '^ok +cma ' \
        '^ok +descriptors ' '^ok +memlock ' '^ok +rdma ' '^ok +tcp .* port [0-9]+' '^ok +transfer .*paths: cma, inline$'
    ends 0 "${DOCTOR[@]}" --json --libfabric "$NEWEST/lib/libfabric.so.1"
    ends 0 jq -e '.status == "ok" and .findings[0].facts.version == "2.6" and .findings[-1].facts.messages.cma > 0' <<<"$OUTPUT"
    ends 0 "${DOCTOR[@]}" --help
    ends 2 "${DOCTOR[@]}" --provider tcp
}

doctor_not_used() {
    ends 1 "${DOCTOR[@]}" --libfabric "$SCRATCH/libfabric.so.1"
    printed '^failed +libfabric .*No such file'
    ends 1 env FI_PROVIDER=tcp "${DOCTOR[@]}"
    printed 'FI_PROVIDER=tcp hides it' 'cure: export FI_PROVIDER=weft$'
    ends 1 env "FI_PROVIDER_PATH=$SCRATCH" "${DOCTOR[@]}"
    printed "there is no libweft-fi.so where libfabric looks: $SCRATCH\$"
    ends 1 env -u FI_PROVIDER_PATH "${DOCTOR[@]}" --provider shm
    printed 'there is no libshm-fi.so where libfabric looks: /usr/lib/.*/libfabric$'
    cc -shared -fPIC -o "$SCRATCH/libweft-fi.so" -x c - <<<'void absent(void); void fi_prov_ini(void) { absent(); }'
    ends 1 env "FI_PROVIDER_PATH=$SCRATCH" "${DOCTOR[@]}"
    printed '^failed +provider .*undefined symbol: absent'
}

doctor_slow() {
    cc -Wall -Wextra -Werror -o "$SCRATCH/forbid-cma" fabtests/install/forbid-cma.c
    ends 3 env -u FI_PROVIDER FI_WEFT_CMA_THRESHOLD=lots FI_WEFT_SHM_STATS=1 FI_WEFT_STAT=1 \
        prlimit --nofile=200 "$SCRATCH/forbid-cma" refuse "${DOCTOR[@]}"
    printed '^warning +cma .*seccomp' '^ok +transfer .*paths: inline, mmap$' '^warning +descriptors +200 ' \
        '^warning +provider .*does not name it' 'FI_WEFT_CMA_THRESHOLD="lots" is not a size.*the default, ' \
        'FI_WEFT_SHM_STATS is for weft_shm' 'FI_WEFT_STAT is not a parameter'
    ends 1 prlimit --core=0 "$SCRATCH/forbid-cma" kill "${DOCTOR[@]}"
    printed '^warning +cma .*SIGSYS.*seccomp' 'cure: set FI_WEFT_DISABLE_CMA=1' '^failed +transfer'
}

doctor_namespaces() {
    local contained=(unshare --map-root-user) outer inner
    "${contained[@]}" --net --pid --kill-child sleep 100 &
    outer=$!
    until inner=$(pgrep -P $outer); do kill -0 $outer && sleep 0.05; done
    ends 3 "${DOCTOR[@]}" --pid "$inner"
    printed '^warning +peer .*PID namespace of its own' '^warning +peer .*another network namespace'
    ends 3 "${contained[@]}" "${DOCTOR[@]}" --pid $outer
    printed '^warning +peer .*different user namespaces'
}

doctor_hosts() {
    ends 0 fabtests/hosts/two-hosts doctors "${DOCTOR[@]}"
    printed '^ok +tcp +eth0 10\.78\.0\.1, port' '^ok +other host .*GB/s; paths: tcp$' '^ok +other host .*has called' \
        '^warning +log .*no transport reaches the peer at 10\.78\.0\.2:.*another host.*no RDMA device.*cannot connect' \
        '^failed +other host ' '^ok +tcp +docker0 172\.17\.0\.1' '^warning +tcp .*no port'
}

doctor_guest() {
    # shellcheck disable=SC2016 # the guest expands them
    ends 0 scripts/vm sh -c '"$@" --provider weft_verbs; echo 1 >/proc/sys/kernel/yama/ptrace_scope
        prlimit --memlock=8388608 setpriv --bounding-set -sys_ptrace "$@"; test $? = 3' - env -u FI_PROVIDER "${DOCTOR[@]}"
    printed '^ok +rdma +rxe0 port 1 is ACTIVE' '^ok +transfer .*paths: verbs_rdma, verbs_send' \
        '^warning +cma .*Yama' 'cure: sysctl kernel.yama' '^warning +memlock +8192 KiB' '^ok +transfer .*paths: inline, mmap'
}

test_doctor() {
    local part
    need_provider weft weft_verbs
    need_packages jq procps
    need_newest_libfabric
    need_scratch
    cargo build --release --workspace
    DOCTOR=("$TARGET/release/weft" doctor)
    export FI_PROVIDER=weft
    [ $# -gt 0 ] || set -- sound not_used slow namespaces hosts
    for part in "$@"; do
        say "${part//_/ }"
        "doctor_$part"
    done
}
