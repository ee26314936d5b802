site_name: cleanrl-fast
theme:
  name: material
  font: false
  features: [content.code.copy]
exclude_docs: /drawing/
validation:
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is read, and nothing is imported
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Install: index.md
  - Which script: choosing.md
  - Copy and modify: tutorial.md
  - Inside a script: scripts.md
  - Your own env: own_env.md
  - Simulators: simulators.md
  - Algorithms:
      - PPO: ppo.md
      - RPO: rpo.md
      - DDPG: ddpg.md
      - TD3: td3.md
      - SAC: sac.md
      - FlashSAC: flashsac.md
      - FastTD3: fasttd3.md
      - FastTD3 beyond Playground: fasttd3_simulators.md
      - PPO and SAC on Playground: playground.md
      - Playground's tasks: playground_tasks.md
      - Your own robot: own_robot.md
      - Legged robots: locomotion.md
      - PPO for discrete actions: discrete.md
      - DQN and PQN: dqn.md
      - PPO on images and vectors: pixels.md
      - PPO on Atari: atari.md
  - Coming from CleanRL or FastTD3: departures.md
  - Flags and run folders: runs.md
  - Launching seeds: launcher.md
  - Comparing runs: rlops.md
  - Tuning: tuning.md
  - Using a trained policy: policy.md
  - Results:
      - Scores: scores.md
      - Speed: speed.md
      - GPUs: gpu.md
  - Reference: reference.md
