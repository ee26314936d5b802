#!/usr/bin/env bash
# PPO and SAC at their published sizes, for a GPU, on all 54 Playground tasks. Arguments go to the launcher:
# `benchmark/playground.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"
workers=1
# Each task, and the spec that SLM-Lab's benchmark (3ebe26c) ran it with.
rows=$(tail -n +2 benchmark/playground_tasks.csv)
mapfile -t tasks < <(cut -d, -f1 <<< "$rows")

for script in ppo_playground_jax ppo_playground sac_playground; do
    launch --command "python cleanrl/$script.py" --num-seeds 3 --env-ids "${tasks[@]}"
done
for preset in $(cut -d, -f2 <<< "$rows" | sort -u); do
    mapfile -t own < <(grep ",$preset," <<< "$rows" | cut -d, -f1)
    launch --command "python cleanrl/ppo_playground_slm_lab.py --exp-name ppo_slm_lab --preset $preset" \
        --num-seeds 4 --env-ids "${own[@]}"
done
exit $status
