# shellcheck shell=bash
# Prints callgrind's instructions for 8-byte operations in shared memory. Arguments: other folders with a libweft_shm-fi.so.
#
# One thread drives both endpoints under FI_THREAD_DOMAIN, so the counts repeat. They cover both sides, and the loop
# of fabtests/guest/rdm_cost.c.

# count_instructions FOLDER WORKLOAD OPERATIONS: for each of the OPERATIONS in a round.
count_instructions() {
    local rounds=2000 profile=$TARGET/instructions/callgrind.$2 total
    FI_PROVIDER_PATH=$1 FI_PROVIDER=weft_shm LD_LIBRARY_PATH=$UPSTREAM/lib \
        timeout 300 valgrind -q --tool=callgrind --toggle-collect=counted_round --callgrind-out-file="$profile" \
        "$TARGET/instructions/rdm_cost" "$2" weft_shm 127.0.0.1 8 $rounds || return
    total=$(sed -n 's/^totals: //p' "$profile")
    [ "$total" -gt 0 ] && echo $((total / rounds / $3))
}

# round_trip PROVIDER [BYSTANDER]: the instructions for each, and the system calls in all.
round_trip() {
    local profile=$TARGET/instructions/callgrind.round-trip
    FI_PROVIDER=$1 LD_LIBRARY_PATH=$UPSTREAM/lib timeout 300 valgrind -q --tool=callgrind --toggle-collect=counted_round \
        --collect-systime=yes --callgrind-out-file="$profile" "$TARGET/instructions/rdm_cost" pingpong "$1" 127.0.0.1 8 4000 "${@:2}"
    awk '/^totals:/ { print int($2 / 4000), $3 + 0 }' "$profile"
}

# What TCP costs a round trip in shared memory. The clock ticks four times meanwhile, and each transport then looks for news.
instructions_beside_tcp() {
    local alone without with calls
    need_provider weft weft_shm
    read -r alone calls < <(round_trip weft_shm)
    echo "a round trip on weft_shm: $alone instructions; $calls system calls in 4,000"
    read -r without calls < <(round_trip weft)
    echo "on weft with no TCP peer: $without; $calls"
    [[ $((100 * without)) -le $((103 * alone)) && $calls -le 32 ]] || die "that is over 3% more, or has system calls"
    read -r with calls < <(round_trip weft weft=tcp)
    echo "with an idle one: $with; $calls"
    [ $((100 * with)) -le $((110 * alone)) ] || die "that is over 10% more"
}

test_instructions() {
    local folder workload counts format='%10s %16s %6s %6s  %s\n'
    need_packages valgrind
    need_provider weft_shm
    need_upstream
    mkdir -p "$TARGET/instructions"
    cc -O2 -Wall -Wextra -Werror -I"$UPSTREAM/include" -o "$TARGET/instructions/rdm_cost" \
        "$ROOT/fabtests/guest/rdm_cost.c" -L"$UPSTREAM/lib" -lfabric || die "rdm_cost.c does not build"
    # shellcheck disable=SC2059 # the format is ours
    printf "$format" "round trip" "streamed message" write read provider
    # This build comes last, so that its profiles stay in target/instructions for callgrind_annotate.
    for folder in "$@" "$FI_PROVIDER_PATH"; do
        counts=()
        for workload in pingpong:1 stream:16 write:16 read:16; do
            counts+=("$(count_instructions "$folder" "${workload%:*}" "${workload#*:}")") ||
                die "${workload%:*} fails with the provider in $folder"
        done
        # shellcheck disable=SC2059
        printf "$format" "${counts[@]}" "$folder"
    done
    instructions_beside_tcp
}
