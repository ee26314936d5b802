#!/usr/bin/env bash
# CleanRL's published experiments with discrete actions. Arguments go to the launcher: `benchmark/discrete.sh --workers 0`
# only lists the runs. Run it again to continue.
set -uo pipefail
cd "$(dirname "$0")/.."
status=0
launch() { python -m cleanrl_utils.benchmark --num-seeds 3 "$@" || { status=$?; ((status < 128)) || exit $status; }; }

for script in ppo dqn pqn; do
    launch --command "python cleanrl/$script.py --no-cuda" --workers "$(nproc)" \
        --env-ids CartPole-v1 Acrobot-v1 MountainCar-v0 "$@"
done
# These take 10M steps each, and need a GPU.
for script in ppo_atari_envpool pqn; do
    launch --command "python cleanrl/$script.py" --workers 1 --env-ids {Pong,BeamRider,Breakout}-v5 "$@"
done
exit $status
