site_name: cleanrl-fast
theme:
  name: material
  font: false
  features: [content.code.copy]
validation:
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
nav:
  - Install: index.md
  - Algorithms:
      - PPO: ppo.md
      - RPO: rpo.md
      - DDPG: ddpg.md
      - FastTD3: fasttd3.md
      - PPO and SAC on Playground: playground.md
      - PPO on Atari: atari.md
  - Flags and run folders: runs.md
  - Launching seeds: launcher.md
  - Comparing runs: rlops.md
  - Speed: speed.md
  - GPUs: gpu.md
