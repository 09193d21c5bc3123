site_name: dali-pipes
strict: true
use_directory_urls: false
exclude_docs: "*.py"
extra_css: [site.css]
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette: {primary: blue grey, accent: deep orange}
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            members_order: source
            filters: ["!^_", "!^(frozen_config|source|readers|manifest)$"]

nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - concepts.md
      - examples.md
      - migration.md
  - Data:
      - datasets.md
      - catalog.md
      - annotations.md
      - fields.md
      - views.md
      - growing.md
      - audit.md
      - large-conversions.md
  - Training:
      - loader.md
      - transforms.md
      - python.md
      - detection.md
      - mosaics.md
      - video.md
      - distributed.md
      - streaming.md
      - integrations.md
  - Speed and testing:
      - profiling.md
      - cpu-ci.md
      - gpu.md
  - Reference:
      - api.md
      - benchmarks.md
      - store-format.md
      - architecture.md
      - CONTRIBUTING.md
