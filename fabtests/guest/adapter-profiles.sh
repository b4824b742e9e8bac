# shellcheck shell=bash
# The quick list under each adapter's limits, with the shim aborting on an overrun.
# Runs in: full rxe 1

status=0
for profile in mlx5 irdma bnxt_re cxgb4; do
    for list in rdm msg; do
        echo "$list under $profile"
        log=$(mktemp)
        chmod 666 "$log"
        (
            export LD_PRELOAD=$TOOLS/libshim.so WEFT_SHIM_PROFILE=$profile WEFT_SHIM_LOG=$log
            # shellcheck source=/dev/null
            . "fabtests/guest/$list.sh"
        ) || status=1
        # A process notes its first post. Any other line is from an abort.
        if grep -v ': posts$' "$log"; then status=1; fi
        for program in 'fi_.*' weft-scenarios; do
            grep -qx "shim: $program under $profile: posts" "$log" || { echo "no $program ran on the shim"; status=1; }
        done
    done
done
exit $status
