# shellcheck shell=bash
# The fast cases of the check `adapter`.
# Runs in: quick rxe 1

# shellcheck source=fabtests/guest/adapter/cases.sh
. fabtests/guest/adapter/cases.sh
run_cases weft_verbs "${FAST[@]}"
