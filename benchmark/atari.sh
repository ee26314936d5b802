#!/usr/bin/env bash
# The three published variants of PPO on the 57 Atari games, for a GPU, and their median human-normalised scores.
# Arguments go to the launcher: `benchmark/atari.sh --workers 0` only lists the runs. Run it again to continue.
source "$(dirname "$0")/launch.sh"
workers=1
mapfile -t games < <(tail -n +2 cleanrl_utils/atari_human_random.csv | cut -d, -f1)

plain="--no-mask-reset-steps --no-bootstrap-time-limits"
for variant in "atari_plain $plain" "atari_vclip $plain --clip-vloss" atari_truncation; do
    launch --command "python cleanrl/ppo_atari_envpool_xla_jax.py --exp-name $variant" --num-seeds 3 \
        --env-ids "${games[@]}"
done
require_finished_runs
python -m cleanrl_utils.rlops --filters '?metric=charts/avg_episodic_return' atari_plain atari_vclip atari_truncation \
    --env-ids "${games[@]}" --output-filename out/atari && python -m cleanrl_utils.hns out/atari.csv
