#!/usr/bin/env bash
# FlashSAC at its published sizes, for a GPU, on published tasks. Arguments go to the launcher:
# `benchmark/flashsac.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"
workers=1

launch --command "python cleanrl/flashsac_continuous_action.py" --num-seeds 5 \
    --env-ids {HalfCheetah,Hopper,Walker2d,Ant,Humanoid}-v4 \
    dm_control/{humanoid-{stand,walk,run},dog-{stand,walk,trot,run}}-v0 \
    dm_control/{cartpole-{balance,swingup}_sparse,pendulum-swingup}-v0
launch --command "python cleanrl/flashsac_playground.py" --num-seeds 5 \
    --env-ids {G1,T1}Joystick{Flat,Rough}Terrain
exit $status
