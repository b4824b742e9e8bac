#!/run/bin/busybox sh
# shellcheck shell=dash
# `vm-barrier NAME` in a guest: returns once every guest has called it with that name.
: >"$VM_CONTROL/at.$1.$VM_RANK"
until [ -e "$VM_CONTROL/at.$1.0" ] && [ -e "$VM_CONTROL/at.$1.$((VM_GUESTS - 1))" ]; do usleep 50000; done
