site_name: gazeadapt
site_description: Adapt a trained PyTorch regressor to a new camera, device or person.
theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.sections
nav:
  - Start here: index.md
  - Tasks:
      - new-camera.md
      - new-instrument.md
      - calibration.md
      - live.md
      - lightning.md
      - evaluating.md
      - methods.md
      - export.md
  - Methods:
      - auto.md
      - unrega.md
      - enhancer.md
      - autoencoder.md
  - Measurements:
      - results.md
      - speed.md
      - rerunning-the-papers.md
  - Reference:
      - models.md
      - command-line.md
      - checkpoints.md
      - training.md
      - saving.md
      - datasets.md
      - gaze.md
      - reference-models.md
      - troubleshooting.md
      - api.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            filters: ["!^_", "!^(predictor|fitted_pipeline)$"]
            inherited_members: true
            merge_init_into_class: true
            members_order: source
