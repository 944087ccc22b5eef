site_name: prefkit
site_dir: build/docs
strict: true
theme: readthedocs
use_directory_urls: false
nav:
  - index.md
  - choosing.md
  - Guides:
      - recordings.md
      - gymnasium.md
      - annotating.md
      - rewards.md
      - improve.md
      - cameras.md
      - loop.md
      - steering.md
      - vision-language.md
      - generating.md
      - maniskill.md
      - importing.md
      - experiments.md
      - publishing.md
      - networks.md
      - pytorch.md
      - extending.md
      - gpus.md
      - clusters.md
      - troubleshooting.md
  - Reference:
      - training.md
      - results.md
      - performance.md
      - memory.md
      - format.md
      - limits.md
      - api.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            members_order: alphabetical
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_labels: false
            show_source: false
            show_submodules: true
validation:
  anchors: warn
  omitted_files: warn
