# shellcheck shell=bash
# Checks of what a command prints and how it ends. Source it after setup.sh.

# ends STATUS COMMAND...: keeps the output in $OUTPUT.
ends() {
    local status=0
    OUTPUT=$("${@:2}" 2>&1) || status=$?
    [ "$status" = "$1" ] || die "'${*:2}' ended with $status, not $1:"$'\n'"$OUTPUT"
}

# printed PATTERN...: the last command printed a line that matches each.
printed() {
    local pattern
    for pattern in "$@"; do
        grep -Em1 -- "$pattern" <<<"$OUTPUT" || die "no line matches '$pattern':"$'\n'"$OUTPUT"
    done
}

# same WHAT EXPECTED ACTUAL
same() {
    diff -u <(echo "$2") <(echo "$3") >&2 || die "$1 is not as expected"
}

# Sets SCRATCH to a folder outside the checkout that lasts until the script ends, as its background jobs do.
need_scratch() {
    SCRATCH=$(mktemp -d)
    trap 'jobs -pr | xargs -r kill -KILL; wait 2>/dev/null; rm -rf "$SCRATCH"' EXIT
}
