#!/usr/bin/env bash
# Check and time every installed script on this machine's GPU, within ten minutes. See --help for the options.
exec "${PYTHON:-python}" "$(dirname "$0")/gpu_check.py" "$@"
