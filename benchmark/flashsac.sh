#!/usr/bin/env bash
# FlashSAC at its published sizes, for a GPU, on published tasks. Arguments go to the launcher:
# `benchmark/flashsac.sh --workers 0` only lists the runs. Run it again to continue.
set -uo pipefail
cd "$(dirname "$0")/.."
status=0
launch() { python -m cleanrl_utils.benchmark --workers 1 "$@" || { status=$?; ((status < 128)) || exit $status; }; }

launch --command "python cleanrl/flashsac_continuous_action.py" --num-seeds 5 \
    --env-ids {HalfCheetah,Hopper,Walker2d,Ant,Humanoid}-v4 \
    dm_control/{humanoid-{stand,walk,run},dog-{stand,walk,trot,run}}-v0 \
    dm_control/{cartpole-{balance,swingup}_sparse,pendulum-swingup}-v0 "$@"
launch --command "python cleanrl/flashsac_playground.py" --num-seeds 5 \
    --env-ids {G1,T1}Joystick{Flat,Rough}Terrain "$@"
exit $status
