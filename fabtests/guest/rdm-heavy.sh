# shellcheck shell=bash
# The scenarios that take gigabytes or hundreds of endpoints, over verbs.
# Runs in: heavy rxe 1

# Under emulation, hundreds of connects at once take minutes, and a thousand have not been seen to finish.
SLOWNESS=20 FI_WEFT_VERBS_CONNECT_TIMEOUT=600000 scenarios weft_verbs heavy --skip 1024_peers
