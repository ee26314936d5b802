#!/usr/bin/env bash
# Every robot of ppo_locomotion.py, on a CPU. Arguments go to the launcher: `benchmark/locomotion.sh --workers 0` only
# lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"

launch --command "python cleanrl/ppo_locomotion.py --no-cuda --preset fast" --num-seeds 3 \
    --env-ids Go1Joystick{Flat,Rough}Terrain SpotFlatTerrainJoystick BerkeleyHumanoidJoystickFlatTerrain
exit $status
