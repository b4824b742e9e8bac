# shellcheck shell=bash
# The manuals list the parameters as fi_info does (--update writes their lists anew), and a refusal is explained.
# Part of the default run.

# One line for each parameter: its name, the transport that it is for, its default and its help, apart by tabs.
parameter_rows() {
    fi_info -g weft | awk -v OFS='\t' '
        /^# FI_WEFT_/ { name = substr($2, 9, length($2) - 9); next }
        sub(/^# weft_/, "") { sub(/:.*/, ""); owners[substr(name, length($0) + 2)]++; owner[substr(name, length($0) + 2)] = $0 }
        sub(/^# weft: /, "") { names[++count] = name; helps[name] = $0 }
        END {
            for (i = 1; i <= count; i++) {
                name = names[i]
                split(helps[name], parts, / \(default: |\)$/)
                transport = owners[name] == 2 || name == "TRANSPORTS" ? "all" : owners[name] == 0 ? "tcp" : owner[name]
                if (name ~ /^(IFACE|TRAFFIC_CLASS|PEER_TIMEOUT|AUTH_KEY)$/) transport = "verbs, tcp"
                print name, transport, parts[2], parts[1]
            }
        }'
}

as_markdown() {
    printf '%s\n' '| Parameter | Transport | Default | Meaning |' '|---|---|---|---|'
    awk -F'\t' '{ printf "| `%s` | %s | `%s` | %s |\n", $1, $2, $3, $4 }'
}

as_roff() {
    awk -F'\t' '{ printf ".TP\n.I FI_WEFT_%s\n%s\nDefault: %s.\n", $1, $4, $3 }'
}

# with_list FILE LIST: the file, with the list in place of what is between its two marks.
with_list() {
    sed '/list of parameters: written by/q' "$1"
    echo "$2"
    sed -n '/end of the list of parameters/,$p' "$1"
}

test_parameters() {
    local rows pair file text
    need_provider weft weft_shm weft_verbs
    rows=$(parameter_rows)
    grep -q $'^STATS\tall\tno\tPrint' <<<"$rows" || die "fi_info -g weft does not explain the stats parameter"
    for pair in docs/parameters.md:as_markdown docs/fi_weft.7:as_roff; do
        file=${pair%:*}
        text=$(with_list "$file" "$("${pair#*:}" <<<"$rows")")
        [ "${1:-}" != --update ] || echo "$text" >"$file"
        diff -u "$file" - <<<"$text" || die "$file is out of date; run scripts/test parameters --update"
    done
    echo "both manuals list all $(wc -l <<<"$rows") parameters"
    text=$(FI_LOG_LEVEL=info FI_LOG_PROV=weft_shm fi_info -p weft_shm -t FI_EP_RDM -c FI_REMOTE_COMM 2>&1) || true
    grep -o -m1 'caps: asked for .*REMOTE_COMM.*, offered .*' <<<"$text" || die "fi_getinfo did not say why it refused"
}
