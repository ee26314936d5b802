"""The flags of tiny Playground runs. Every test loads these, also in mjlab's environment, which has no JAX."""

ENVS = "--no-cuda --num-envs 4 --num-eval-envs 4 --max-episode-steps 5 --total-timesteps 96 --short-envs 0"
PPO = (
    "--unroll-length 3 --batch-size 4 --num-minibatches 2 --num-updates-per-batch 2 --final-lr-share 0.5 "
    "--policy-hidden-layer-sizes 8 --value-hidden-layer-sizes 8"
)
SLM_LAB = PPO.replace("length 3", "length 6").replace("size 4 --num-minibatches 2", "size 12 --normalize-v-targets")
SAC = "--update-interval 6 --num-updates 2 --batch-size 8 --buffer-size 50 --learning-starts 24 --hidden-size 8"
