#!/usr/bin/env bash
# CleanRL's published TD3 experiments, on today's ids. Arguments go to the launcher: `benchmark/td3.sh --workers 0` only
# lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"

launch --command "python cleanrl/td3_continuous_action.py --no-cuda" --num-seeds 3 \
    --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 InvertedPendulum-v4 Humanoid-v4 Pusher-v5
exit $status
