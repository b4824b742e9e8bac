# shellcheck shell=bash
# The engine's scenarios over verbs, and those of the joined endpoint: within a guest, and between two.
# Runs in: full rxe 1
# Runs in: full rxe 2

status=0
scenarios weft_verbs --skip heavy || status=1
scenarios weft hybrid:: || status=1
exit $status
