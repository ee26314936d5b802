#!/usr/bin/env bash
# CleanRL's published RPO experiments, on today's ids; benchmark/ppo.sh has their baseline. Arguments go to the
# launcher: `benchmark/rpo.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"
mapfile -t dm_control < benchmark/dm_control_ids.txt
small_alpha=(Ant-v4 HalfCheetah-v4 Hopper-v4 InvertedDoublePendulum-v4 Reacher-v4 Swimmer-v4 Pusher-v5)

# The script's task presets give the small_alpha tasks their published 0.01.
launch --command "python cleanrl/rpo_continuous_action.py --no-cuda" --num-seeds 10 \
    --env-ids "${dm_control[@]}" HumanoidStandup-v4 Humanoid-v4 InvertedPendulum-v4 Walker2d-v4 "${small_alpha[@]}" \
    Pendulum-v1 BipedalWalker-v3

launch --num-seeds 10 --env-ids "${small_alpha[@]}" \
    --command "python cleanrl/rpo_continuous_action.py --no-cuda --exp-name rpo_continuous_action_alpha_0_5 --rpo-alpha 0.5"
exit $status
