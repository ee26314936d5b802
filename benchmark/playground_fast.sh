#!/usr/bin/env bash
# The fast presets on Playground's dm_control tasks, for a CPU: PPO on all 25, and SAC and FastTD3 on eight of different
# kinds. Arguments go to the launcher: `benchmark/playground_fast.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"
cheap=(AcrobotSwingup{,Sparse} BallInCup Cartpole{Balance,Swingup}{,Sparse} CheetahRun Finger{Spin,TurnEasy,TurnHard})
cheap+=(PendulumSwingup PointMass Reacher{Easy,Hard} WalkerWalk)
eight=(BallInCup CartpoleSwingup CheetahRun FingerSpin PendulumSwingup PointMass ReacherEasy WalkerStand)

# Where the physics is slow, PPO has fewer transitions than the preset's, so that a run fits in about 15 minutes of one core.
ppo="python cleanrl/ppo_playground_jax.py --preset fast --exp-name ppo_playground_jax_fast"
launch --num-seeds 1 --env-ids "${cheap[@]}" --command "$ppo"
launch --num-seeds 1 --env-ids FishSwim Walker{Run,Stand} --command "$ppo --total-timesteps 1e6"
launch --num-seeds 1 --env-ids Hopper{Hop,Stand} --command "$ppo --total-timesteps 7e5"
launch --num-seeds 1 --env-ids SwimmerSwimmer6 --command "$ppo --total-timesteps 4e5 --env-backend warp"
launch --num-seeds 1 --env-ids Humanoid{Run,Stand,Walk} --command "$ppo --total-timesteps 2e5"

launch --num-seeds 1 --env-ids "${eight[@]}" \
    --command "python cleanrl/sac_playground.py --preset fast --exp-name sac_playground_fast"
launch --num-seeds 1 --env-ids "${eight[@]}" --command "python cleanrl/fasttd3_playground.py --preset fast"
exit $status
