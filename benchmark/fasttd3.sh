#!/usr/bin/env bash
# FastTD3 at its published sizes, for a GPU, on every Playground task that has a published preset. Arguments go to the
# launcher: `benchmark/fasttd3.sh --workers 0` only lists the runs. Run it again to continue.
set -uo pipefail
cd "$(dirname "$0")/.."
humanoids=(G1JoystickFlatTerrain G1JoystickRoughTerrain T1JoystickFlatTerrain T1JoystickRoughTerrain)
status=0
launch() { python -m cleanrl_utils.benchmark --workers 1 "$@" || { status=$?; ((status < 128)) || exit $status; }; }

launch --command "python cleanrl/fasttd3_playground.py" --num-seeds 3 \
    --env-ids "${humanoids[@]}" Go1JoystickFlatTerrain Go1JoystickRoughTerrain Go1Getup CheetahRun \
    LeapCubeReorient LeapCubeRotateZAxis "$@"

# The authors' recipe for SimbaV2.
launch --num-seeds 3 --env-ids "${humanoids[@]}" --command "python cleanrl/fasttd3_playground.py \
    --exp-name fasttd3_simbav2 --agent fasttd3_simbav2 --batch-size 8192 --weight-decay 0 --critic-hidden-dim 512 \
    --actor-hidden-dim 256 --critic-learning-rate-end 3e-5 --actor-learning-rate-end 3e-5" "$@"
exit $status
