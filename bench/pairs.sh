# What the comparisons share. Source it, and define `measure PATH`, which prints one run's times.
#
# The two runs of a pair follow each other, and take turns to go first. A ratio is the rival's time
# over ucrux's, so above 1 means that ucrux is faster.

set -euo pipefail
export LC_ALL=C
built=${CARGO_TARGET_DIR:-$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../target}/release
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

fail() {
    echo "error: $*" >&2
    exit 1
}

check_numbers() {
    local number
    for number; do
        [[ $number =~ ^[1-9][0-9]{0,8}$ ]] || fail "'$number' is not a number from 1 to 999999999"
    done
}

# Makes $1 pairs of runs on ucrux and on the rival $2. Each becomes a line of ucrux's times and the rival's.
run_pairs() {
    local pair ours theirs
    for ((pair = 0; pair < $1; pair++)); do
        ((pair % 2)) || ours=$(measure ucrux)
        theirs=$(measure "$2")
        ((pair % 2 == 0)) || ours=$(measure ucrux)
        echo "$ours $theirs"
    done >"$scratch/pairs"
}

# The quartile $2 (1, 2 or 3) of the awk expression $1 over the pairs.
quartile() {
    awk "{ print $1 }" "$scratch/pairs" | sort -g | awk -v quartile="$2" '
        { sorted[NR - 1] = $1 }
        END { at = (NR - 1) * quartile / 4; low = int(at)
              print sorted[low] + (at - low) * (sorted[low + 1] - sorted[low]) }'
}

# Ends a table's row with the times in the columns $1 (ucrux's) and $2, their ratio and its quartiles.
print_ratio() {
    local ratio="\$$2 / \$$1"
    printf ' %.1f | %.1f | %.2f | %.2f-%.2f |\n' "$(quartile "\$$1" 2)" "$(quartile "\$$2" 2)" \
        "$(quartile "$ratio" 2)" "$(quartile "$ratio" 1)" "$(quartile "$ratio" 3)"
}
