# shellcheck shell=bash
# Instructions, by callgrind: fi_send on a message endpoint beside upstream's, without the caller's and the driver's shares.
# Runs in: full rxe 1
# Needs: valgrind

rounds=500

# count PROVIDER: the instructions of one call. Each toggle turns counting on or off for a function's duration.
count() {
    local profile=$VM_SCRATCH/callgrind.msg.$1
    GLIBC_TUNABLES=glibc.cpu.x86_rep_stosb_threshold=0x7fffffff LD_LIBRARY_PATH=$UPSTREAM/lib \
        timeout 900 valgrind -q --tool=callgrind --toggle-collect=counted_send --callgrind-out-file="$profile" \
        --compress-strings=no --compress-pos=no "$TOOLS/msg_cost" "$1" "$VM_ADDR" $rounds || return
    # The line after "calls=" has the cost of a call, and "cob=" before it names the library that is called.
    awk -v rounds=$rounds '/^ob=/ { inside = /librxe/ } /^cob=/ { driver = /librxe/ } /^totals:/ { all = $2 }
        /^calls=/ { getline; if (driver && !inside) theirs += $2; driver = 0; next }
        /^fn=/ { calling = /counted_send/ } /^[0-9]/ && calling { caller += $2 }
        END { if (!theirs || !caller) exit 1; print int((all - theirs - caller) / rounds), int(theirs / rounds) }' "$profile"
}

read -r ours driver < <(count weft_verbs)
read -r theirs their_driver < <(count verbs)
echo "fi_send of 1 KiB: weft_verbs $ours instructions and $driver in the driver, verbs $theirs and $their_driver"
# The figures are reported and have no limit, so this fails only if nothing was counted.
[ "$ours" -gt 0 ] && [ "$theirs" -gt 0 ]
