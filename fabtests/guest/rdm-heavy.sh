# shellcheck shell=bash
# The scenarios that take gigabytes or a thousand endpoints, over verbs.
# Runs in: heavy rxe 1

scenarios weft_verbs heavy
