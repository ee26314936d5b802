#!/usr/bin/env bash
# CleanRL's published PPO experiments, on today's ids. Arguments go to the launcher: `benchmark/ppo.sh --workers 0`
# only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"
mapfile -t dm_control < benchmark/dm_control_ids.txt

launch --command "python cleanrl/ppo_continuous_action.py --no-cuda" --num-seeds 3 \
    --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 InvertedPendulum-v4 Humanoid-v4 Pusher-v5 "${dm_control[@]}"

# The baseline for benchmark/rpo.sh.
launch --num-seeds 10 \
    --command "python cleanrl/ppo_continuous_action.py --no-cuda --exp-name ppo_continuous_action_8M --total-timesteps 8e6" \
    --env-ids "${dm_control[@]}" HumanoidStandup-v4 Humanoid-v4 InvertedPendulum-v4 Walker2d-v4 Ant-v4 HalfCheetah-v4 \
    Hopper-v4 InvertedDoublePendulum-v4 Reacher-v4 Swimmer-v4 Pusher-v5 Pendulum-v1 BipedalWalker-v3
exit $status
