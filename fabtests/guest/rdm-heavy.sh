# shellcheck shell=bash
# The scenarios that take gigabytes or hundreds of endpoints, over verbs.
# Runs in: heavy rxe 1

# Under emulation, a thousand connects at once take about a minute, and far longer on a busy host.
SLOWNESS=20 FI_WEFT_VERBS_CONNECT_TIMEOUT=600000 scenarios weft_verbs heavy
