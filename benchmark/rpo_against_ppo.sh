#!/usr/bin/env bash
# RPO and PPO with --preset fast on six dm_control tasks: 36 runs, for a CPU. Arguments go to the launcher:
# `benchmark/rpo_against_ppo.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"

for name in ppo rpo; do
    launch --command "python cleanrl/${name}_continuous_action.py --preset fast --total-timesteps 2000000 --exp-name ${name}_fast" \
        --env-ids dm_control/{cartpole-swingup,pendulum-swingup,finger-spin,cheetah-run,hopper-stand,walker-walk}-v0
done
exit $status
