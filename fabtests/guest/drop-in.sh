# shellcheck shell=bash
# Copied as libverbs-fi.so, the library serves programs that name upstream's provider, its protocol and its parameters.
# Runs in: full rxe 1

folder=$(mktemp -d)
cp "$FI_PROVIDER_PATH/libweft-fi.so" "$folder/libverbs-fi.so"
export FI_PROVIDER_PATH=$folder FI_VERBS_STATS=1

# Upstream's verbs has no such parameter, and no RDM endpoint of its own.
fi_info -g verbs | grep -a FI_VERBS_UNEXPECTED_BUDGET
offer=$(FI_VERBS_IFACE=eth FI_VERBS_DEVICE_NAME=rx FI_VERBS_TX_SIZE=77 fi_info -p verbs -t FI_EP_MSG -v)
for line in 'protocol: FI_PROTO_RDMA_CM_IB_RC' 'addr_format: FI_SOCKADDR_IN' ' size: 77'; do
    grep -m1 "$line\$" <<<"$offer"
done
for variable in FI_VERBS_IFACE FI_VERBS_DEVICE_NAME; do
    if env $variable=absent fi_info -p verbs; then exit 1; fi
done

runner=("$TOOLS/weft-runner" --expect weft_verbs --address "$VM_ADDR" --patience 30)
"${runner[@]}" --provider verbs "fi_cq_data -e msg" "fi_cq_data -e rdm"
"${runner[@]}" --provider 'verbs;ofi_rxm' fi_rdm_tagged_peek
scenarios verbs clients::a_descriptor_under_ofi_rxm
