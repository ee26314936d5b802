#!/usr/bin/env bash
# The fast presets on Playground's dm_control tasks, for a CPU: PPO on all 25, and SAC and FastTD3 on eight of different
# kinds. Arguments go to the launcher: `benchmark/playground_fast.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"
all=(AcrobotSwingup{,Sparse} BallInCup Cartpole{Balance,Swingup}{,Sparse} CheetahRun Finger{Spin,TurnEasy,TurnHard})
all+=(FishSwim Hopper{Hop,Stand} Humanoid{Run,Stand,Walk} PendulumSwingup PointMass Reacher{Easy,Hard} SwimmerSwimmer6)
all+=(Walker{Run,Stand,Walk})
eight=(BallInCup CartpoleSwingup CheetahRun FingerSpin PendulumSwingup PointMass ReacherEasy WalkerStand)

launch --num-seeds 1 --env-ids "${all[@]}" \
    --command "python cleanrl/ppo_playground_jax.py --preset fast --exp-name ppo_playground_jax_fast"
launch --num-seeds 1 --env-ids "${eight[@]}" \
    --command "python cleanrl/sac_playground.py --preset fast --exp-name sac_playground_fast"
launch --num-seeds 1 --env-ids "${eight[@]}" --command "python cleanrl/fasttd3_playground.py --preset fast"
exit $status
