site_name: patchkit
site_description: Activation patching for Hugging Face language models
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Start: index.md
  - Guide:
      - Which verb?: verbs.md
      - Concepts: concepts.md
      - Your own prompts: tasks.md
      - Models and sites: models.md
      - Results and reports: results.md
  - Going further:
      - Interventions: interventions.md
      - Behaviours: behaviours.md
      - Your own parts: custom.md
      - Directions: directions.md
      - Paths: paths.md
      - Attribution: attribution.md
      - Lenses: lenses.md
      - Circuits: circuits.md
      - Recipes: recipes.md
      - Long runs: long-runs.md
      - Large models: large-models.md
      - From other libraries: peers.md
  - Evidence:
      - Reproductions: reproductions.md
      - Speed: speed.md
  - Reference:
      - Errors and limits: errors.md
      - API: api.md
      - Inside patchkit: contributing.md
hooks: [scripts/run_blocks.py]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            filters: ["!^_", "!^encode$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
extra_css: [wide.css]
