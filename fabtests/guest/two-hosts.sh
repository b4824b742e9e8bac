# shellcheck shell=bash
# The benchmark's two-host mode, in its quick form. It checks the data; its times mean nothing here.
# Runs in: full rxe 2

meet
if [ "$VM_RANK" = 0 ]; then
    timeout 600 scripts/bench --server "$VM_ADDR"
else
    table=$(timeout 600 scripts/bench --client "$VM_PEER" --quick)
    echo "$table"
    [ "$(grep -cE '^\| (send|write|read) .*x \|$' <<<"$table")" = 9 ]
fi
