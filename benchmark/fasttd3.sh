#!/usr/bin/env bash
# FastTD3 at its published sizes, for a GPU, on every task that has a published preset. Arguments go to the launcher:
# `benchmark/fasttd3.sh --workers 0` only lists the runs. Run it again to continue. HumanoidBench and Isaac Lab each
# need an environment of their own, and are skipped where they are not installed.
source "$(dirname "$0")/launch.sh"
workers=1
humanoids=(G1JoystickFlatTerrain G1JoystickRoughTerrain T1JoystickFlatTerrain T1JoystickRoughTerrain)

launch --command "python cleanrl/fasttd3_playground.py" --num-seeds 3 \
    --env-ids "${humanoids[@]}" Go1JoystickFlatTerrain Go1JoystickRoughTerrain Go1Getup CheetahRun \
    LeapCubeReorient LeapCubeRotateZAxis

# The authors' recipe for SimbaV2.
simba="--exp-name fasttd3_simbav2 --agent fasttd3_simbav2 --batch-size 8192 --weight-decay 0"
simba+=" --critic-learning-rate-end 3e-5 --actor-learning-rate-end 3e-5"
launch --num-seeds 3 --env-ids "${humanoids[@]}" \
    --command "python cleanrl/fasttd3_playground.py $simba --critic-hidden-dim 512 --actor-hidden-dim 256"

# Meta-World takes 23 MB an env, so evaluation has fewer envs than published.
for agent in "" "$simba"; do
    launch --command "python cleanrl/fasttd3_multitask.py --num-eval-envs 500 $agent" --num-seeds 3 \
        --env-ids MTBench-meta-world-v2-mt{10,50}
done

installed() {
    python -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))" && return
    echo "Skipping $1, which is not installed here." >&2
    return 1
}
others=(--command "python cleanrl/fasttd3_continuous_action.py" --num-seeds 3 --env-ids)
installed humanoid_bench && launch "${others[@]}" \
    h1hand-{stand,walk,run,hurdle,reach,balance_simple,balance_hard,pole,truck,maze,push,basketball,window,package}-v0
installed isaaclab && launch "${others[@]}" Isaac-{Lift-Cube,Open-Drawer}-Franka-v0 \
    Isaac-Velocity-{Flat,Rough}-{H1,G1}-v0 Isaac-Repose-Cube-{Allegro,Shadow}-Direct-v0
exit $status
