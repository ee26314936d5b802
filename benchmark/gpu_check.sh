#!/usr/bin/env bash
# Work through the queue of GPU measurements for --minutes N. See --help for the options.
# On a host without a network, begin with `--offline DIR`, the folder that `--pack DIR` wrote elsewhere.
set -euo pipefail
python=${PYTHON:-python}
root=$(cd "$(dirname "$0")/.." && pwd)
if [ "${1:-}" = --offline ]; then
    pack=$(cd "${2:?--offline needs the folder that --pack wrote}" && pwd)
    shift 2
    site=$("$python" "$root/benchmark/gpu/pack.py" "$pack")
    export PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" GPU_CHECK_PACK=$pack
fi
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "$python" -m benchmark.gpu "$@"
