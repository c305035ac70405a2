site_name: serrate
site_dir: target/site
use_directory_urls: false
hooks: [build/docs_site.py]
watch: [README.md, python]

theme:
  name: readthedocs
  navigation_depth: 2

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [build/docs_site.py]
            filters: ["!^_"]
            merge_init_into_class: true
            docstring_section_style: list
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - Guide:
      - docs/guide/concepts.md
      - docs/guide/pytorch.md
      - docs/guide/keyed.md
      - docs/guide/features.md
      - docs/guide/sequences.md
      - docs/guide/serving.md
      - docs/guide/migration.md
      - docs/guide/switching.md
  - docs/performance.md
  - Reference:
      - docs/reference/ops.md
      - docs/reference/jagged.md
      - docs/reference/sequences.md
      - docs/reference/sparse.md
      - docs/reference/features.md
      - docs/reference/ragged.md
      - docs/reference/embedding.md
      - docs/reference/training.md
      - docs/reference/cache.md
      - docs/reference/quantized.md
      - docs/reference/indices.md
      - docs/reference/rust.md
  # `build/docs_site.py` makes these from the docstrings.
  - Python API:
      - api/serrate.ops.md
      - api/serrate.nn.md
      - api/serrate.optim.md
      - api/serrate.features.md
      - api/serrate.embedding.md
      - api/serrate.jagged.md
      - api/serrate.sparse.md
      - api/serrate.fp8.md
  - Internals:
      - CONTRIBUTING.md
      - docs/internals/architecture.md
      - docs/internals/adding-an-op.md
      - docs/internals/building.md
      - docs/internals/testing.md
  - CHANGELOG.md
