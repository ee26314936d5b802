# What the algorithms' shell scripts share. Each sources this file, calls `launch`, and ends with `exit $status`.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
arguments=("$@")
workers=$(nproc)
status=0

# The launcher, with the shell script's own arguments last, so that they win. A failed run lets the next experiment
# start; a signal does not.
launch() {
    python -m cleanrl_utils.benchmark --workers "$workers" "$@" "${arguments[@]}" && return
    status=$?
    ((status < 128)) || exit $status
}

# Before a comparison: end here if a run has failed, or if the runs were only listed.
require_finished_runs() {
    if ((status)) || [[ " ${arguments[*]} " == *" --workers 0 "* ]]; then
        exit $status
    fi
}
