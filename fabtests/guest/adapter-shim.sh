# shellcheck shell=bash
# The shim itself: it lets each kind of queue fill, aborts on one more, and shows a profile's limits to any program.
# Runs in: quick rxe 1
# Runs in: full rxe 1

ulimit -c 0
for run in mlx5:send irdma:receive bnxt_re:shared-receive cxgb4:completion; do
    queue=${run#*:} status=0
    output=$(WEFT_SHIM_PROFILE=${run%:*} LD_LIBRARY_PATH=$UPSTREAM/lib timeout 60 "$TOOLS/adapter" none "overrun-$queue" 2>&1) ||
        status=$?
    echo "$output"
    [[ $status = 134 && $output == full*"under ${run%:*}: overrun of a ${queue/-/ } queue"* ]] || exit 1
done

limits=$(WEFT_SHIM_PROFILE=irdma LD_PRELOAD=$TOOLS/libshim.so ibv_devinfo -v)
for line in 'max_sge:\s+13' 'max_qp_wr:\s+4063' 'max_srq:\s+0' 'atomic_cap:\s+ATOMIC_NONE'; do
    grep -E "$line\b" <<<"$limits"
done
