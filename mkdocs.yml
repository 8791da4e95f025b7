site_name: prunekit
use_directory_urls: false  # so that site/index.html works without a server
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from the network
  navigation_depth: 2
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
nav:
  - index.md
  - Jobs:
      - while-training.md
      - no-training.md
      - choosing.md
      - latency.md
      - int8.md
      - language-models.md
      - hugging-face.md
      - yolo.md
      - command-line.md
      - locks.md
      - torch-pruning.md
  - Topics:
      - plots.md
      - distillation.md
      - blocks.md
      - heads.md
      - experts.md
      - training.md
      - memory.md
      - models.md
      - layer-rules.md
  - Reference:
      - api.md
      - troubleshooting.md
      - benchmarks.md
      - how-it-works.md
      - extending.md
