# shellcheck shell=bash
# What one transfer asks of the device, beside ofi_rxm: the table of docs/verbs.md, which has the method.
# Runs in: full rxe 1

costs() {
    LD_LIBRARY_PATH=$UPSTREAM/lib timeout 900 "$TOOLS/adapter" "$1" costs
}

ours=$(costs weft_verbs)
theirs=$(costs 'verbs;ofi_rxm')
paste <(echo "$ours") <(echo "$theirs") | awk -F'\t' '
    BEGIN {
        columns = split("registrations,system calls,work requests,round trips,copied bytes", names, ",")
        printf "| Weft / rxm |"
        for (column = 1; column <= columns; column++) printf " %s |", names[column]
        print "\n|---|---:|---:|---:|---:|---:|"
    }
    NF != 2 * columns + 2 || $1 != $(columns + 2) { failed = 1 }
    {
        printf "| %s |", $1
        for (column = 1; column <= columns; column++) {
            ours = $(1 + column) + 0; theirs = $(columns + 2 + column) + 0; cell = $1 ", " names[column]
            printf (ours > theirs ? " **%.10g** / %.10g |" : " %.10g / %.10g |"), ours, theirs
            if (ours > theirs) { notes = notes "FAILED " cell ": Weft needs more than rxm\n"; failed = 1 }
        }
        print ""
    }
    END { printf "%s", notes; exit failed || NR != 9 }'
