#!/usr/bin/env bash
# CleanRL's published DDPG experiments, on today's ids, and the comparison of the two scripts. Arguments go to the
# launcher: `benchmark/ddpg.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"
tasks=(HalfCheetah-v4 Walker2d-v4 Hopper-v4 InvertedPendulum-v4 Humanoid-v4 Pusher-v5)

for script in ddpg_continuous_action ddpg_jax; do
    launch --command "python cleanrl/$script.py --no-cuda" --num-seeds 3 --env-ids "${tasks[@]}"
done
require_finished_runs
python -m cleanrl_utils.rlops --filters 'ddpg_continuous_action?preset=None' 'ddpg_jax?preset=None' \
    --env-ids "${tasks[@]}" --output-filename out/ddpg
