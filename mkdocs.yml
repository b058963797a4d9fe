site_name: pyllama
site_dir: .cache/site
theme: readthedocs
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
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - building.md
  - Tutorials: [c-api.md, wrappers.md, testing.md]
  - Tasks:
      - models.md
      - chat.md
      - sessions.md
      - structured-output.md
      - pictures.md
      - embeddings.md
      - engine.md
      - server.md
      - operating.md
      - clients.md
      - scaling-out.md
      - core.md
      - inside.md
      - cli.md
      - bindgen.md
      - rules.md
      - from-llama-cpp-python.md
  - Reference: [api.md, settings.md, ownership.md, limits.md, performance.md, architecture.md]
