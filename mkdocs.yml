site_name: domainbed-drm
theme: readthedocs
hooks: [scripts/site_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - Guides:
      - sweeps.md
      - tables.md
      - own-data.md
      - own-table.md
      - reviews.md
      - sensors.md
      - future.md
      - advise.md
      - models.md
      - export.md
      - add-a-baseline.md
      - hooks-and-adapters.md
      - python.md
      - domainbed.md
  - Explanations:
      - protocol.md
      - method.md
      - mixture.md
      - target-head.md
      - baselines.md
      - suite.md
      - results/README.md
      - speed.md
      - architecture.md
  - Reference:
      - commands.md
      - api.md
      - benchmarks.md
      - backbones.md
      - metrics.md
      - plugins.md
      - records.md
  - CHANGELOG.md
  - CONTRIBUTING.md
