#!/usr/bin/env bash
# The fast presets on Playground's dm_control tasks, for a CPU: PPO on all 25, and SAC and FastTD3 on eight of different
# kinds. Arguments go to the launcher: `benchmark/playground_fast.sh --workers 0` only lists the runs. Run it again to continue.
set -uo pipefail
cd "$(dirname "$0")/.."
mapfile -t tasks < <(sed -n 2,26p benchmark/playground_tasks.csv | cut -d, -f1)
eight=(BallInCup CartpoleSwingup CheetahRun FingerSpin PendulumSwingup PointMass ReacherEasy WalkerStand)
status=0
launch() { python -m cleanrl_utils.benchmark --workers "$(nproc)" "$@" || { status=$?; ((status < 128)) || exit $status; }; }

launch --num-seeds 1 --env-ids "${tasks[@]}" "$@" \
    --command "python cleanrl/ppo_playground_jax.py --preset fast --exp-name ppo_playground_jax_fast"
launch --num-seeds 1 --env-ids "${eight[@]}" "$@" \
    --command "python cleanrl/sac_playground.py --preset fast --exp-name sac_playground_fast"
launch --num-seeds 1 --env-ids "${eight[@]}" "$@" --command "python cleanrl/fasttd3_playground.py --preset fast"
exit $status
