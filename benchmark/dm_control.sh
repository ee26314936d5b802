#!/usr/bin/env bash
# RPO and PPO with --preset fast on the 38 dm_control tasks where a published score of either exceeds 50: 76 runs, for a
# CPU. Arguments go to the launcher: `benchmark/dm_control.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"

# A task has 2M steps, or as many as fit in about 15 minutes of one core.
rows=$(tail -n +2 benchmark/dm_control_budgets.csv)
for steps in $(cut -d, -f2 <<< "$rows" | sort -u); do
    mapfile -t tasks < <(grep ",$steps$" <<< "$rows" | cut -d, -f1)
    for name in ppo rpo; do
        launch --num-seeds 1 --env-ids "${tasks[@]}" \
            --command "python cleanrl/${name}_continuous_action.py --preset fast --total-timesteps $steps --exp-name ${name}_fast"
    done
done
exit $status
