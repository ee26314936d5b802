#!/usr/bin/env bash
# Every robot of ppo_locomotion.py, on a CPU. Arguments go to the launcher: `benchmark/locomotion.sh --workers 0` only
# lists the runs. Run it again to continue.
set -euo pipefail
cd "$(dirname "$0")/.."

python -m cleanrl_utils.benchmark --command "python cleanrl/ppo_locomotion.py --no-cuda --preset fast" \
    --workers "$(nproc)" --num-seeds 3 \
    --env-ids Go1Joystick{Flat,Rough}Terrain SpotFlatTerrainJoystick BerkeleyHumanoidJoystickFlatTerrain "$@"
