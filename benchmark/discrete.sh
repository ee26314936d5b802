#!/usr/bin/env bash
# CleanRL's published experiments with discrete actions. Arguments go to the launcher: `benchmark/discrete.sh --workers 0`
# only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"

for script in ppo dqn pqn; do
    launch --command "python cleanrl/$script.py --no-cuda" --num-seeds 3 \
        --env-ids CartPole-v1 Acrobot-v1 MountainCar-v0
done
# These take 10M steps each, and need a GPU.
workers=1
for script in ppo_atari_envpool pqn; do
    launch --command "python cleanrl/$script.py" --num-seeds 3 --env-ids {Pong,BeamRider,Breakout}-v5
done
exit $status
