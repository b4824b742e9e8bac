# shellcheck shell=bash
# Every case of upstream's fabtests that weft_verbs is expected to pass.
# Runs in: full rxe 1

fabtests --timeout 600 --list standard,multi-recv,extra
