# shellcheck shell=bash
# The verbs side, in QEMU guests with soft RDMA devices. Arguments: quick (the default), full, heavy, siw, or names of checks.
# Part of the default run.
#
# A check is a file in fabtests/guest; the README there has the format. WEFT_NO_GUEST=1 opts out.

# The lines "LIST DEVICE GUESTS" that a check declares.
places_of() {
    sed -n 's/^# Runs in: //p' "$ROOT/fabtests/guest/$1.sh"
}

# Prints "DEVICE GUESTS CHECK" for each run that the arguments select.
select_checks() {
    local wanted file check list device guests
    for wanted in "$@"; do
        for file in "$ROOT"/fabtests/guest/*.sh; do
            check=$(basename "$file" .sh)
            while read -r list device guests; do
                case $wanted in "$list" | "$check") echo "$device $guests $check" ;; esac
            done < <(places_of "$check")
        done | grep . || die "'$wanted' is neither a list nor a check in fabtests/guest"
    done
}

# Builds $TOOLS/libshim.so, and $TOOLS/adapter, which has it before libibverbs and the C library.
build_adapter() {
    local compile=(cc -O2 -Wall -Wextra -Werror -D_GNU_SOURCE) guest=$ROOT/fabtests/guest
    "${compile[@]}" -shared -fPIC -o "$TOOLS/libshim.so" "$guest"/shim/*.c || die "the shim does not build"
    "${compile[@]}" -I"$UPSTREAM/include" -o "$TOOLS/adapter" "$guest"/adapter/*.c "$TOOLS/libshim.so" \
        -L"$UPSTREAM/lib" -lfabric -libverbs || die "the adapter's cases do not build"
}

# build_programs CHECK...: the check NAME-OF-IT gets $TOOLS/NAME_OF_IT if there is a C file of that name.
build_programs() {
    local name
    [[ " $*" != *" adapter"* ]] || build_adapter
    [[ " $* " != *" two-hosts "* ]] || need_two_hosts
    for name in "${@//-/_}"; do
        [ -e "$ROOT/fabtests/guest/$name.c" ] || continue
        cc -O2 -Wall -Wextra -Werror -I"$UPSTREAM/include" -o "$TOOLS/$name" "$ROOT/fabtests/guest/$name.c" \
            -L"$UPSTREAM/lib" -lfabric -lrdmacm -libverbs || die "$name.c does not build"
    done
}

test_verbs() {
    if [ -n "${WEFT_NO_GUEST:-}" ]; then
        say "NOT RUN: WEFT_NO_GUEST is set, so the verbs side is untested"
        return
    fi
    local runs boot boots checks packages status=0
    runs=$(select_checks "${@:-quick}") || return 1
    runs=$(sort -u -k2,2r -k1,1 -k3 <<<"$runs")
    read -ra packages < <(cut -d' ' -f3 <<<"$runs" | while read -r check; do
        sed -n 's/^# Needs: //p' "$ROOT/fabtests/guest/$check.sh"
    done | xargs)
    need_packages "${packages[@]}"
    need_provider weft weft_shm weft_verbs
    need_upstream
    need_runner
    need_scenarios
    mapfile -t boots < <(cut -d' ' -f1,2 <<<"$runs" | uniq)
    for boot in "${boots[@]}"; do
        mapfile -t checks < <(sed -n "s/^$boot //p" <<<"$runs")
        build_programs "${checks[@]}"
        say "${boot#* } guest(s) with ${boot% *}: ${checks[*]}"
        # Each guest gets a core for each polling process. Its memory is only reserved; fabtests maps gigabytes.
        "$ROOT/scripts/vm" -d "${boot% *}" -n "${boot#* }" -c $((2 / ${boot#* })) -m $((10240 / ${boot#* } ** 2)) \
            -t $((3600 * ${#checks[@]})) \
            env FABTESTS_BIN="$FABTESTS_BIN" UPSTREAM="$UPSTREAM" TOOLS="$TOOLS" \
            bash "$ROOT/scripts/lib/vm-checks.sh" "${checks[@]}" || status=1
    done
    return "$status"
}
