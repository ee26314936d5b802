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
      - PPO and RPO: ppo.md
      - DDPG, TD3 and SAC: off_policy.md
      - FlashSAC: flashsac.md
      - FastTD3: fasttd3.md
      - Discrete actions: discrete.md
      - Images and vectors: pixels.md
      - Atari: atari.md
      - PPO and SAC on Playground: playground.md
      - Playground's joystick tasks: locomotion.md
      - Your own robot: own_robot.md
  - Flags and run folders: runs.md
  - Launching seeds: launcher.md
  - Comparing runs: rlops.md
  - Tuning: tuning.md
  - Using a trained policy: policy.md
  - Scores: scores.md
  - Speed: speed.md
  - Contributing: contributing.md
  - Reference: reference.md
