# shellcheck shell=bash
# The scenarios that take gigabytes or a thousand endpoints, over verbs.
# Runs in: heavy rxe 1

# Under emulation, hundreds of connects at once take minutes.
SLOWNESS=20 FI_WEFT_VERBS_CONNECT_TIMEOUT=600000 scenarios weft_verbs heavy
