site_name: jaxformer
site_description: The Transformer block as pure, jit-compiled JAX functions over pytrees
site_dir: site
use_directory_urls: false  # The built pages also open straight from disk, though search needs a server.
watch: [README.md, CHANGELOG.md, jaxformer, examples]

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
  - Building models:
      - The block and models: guide.md
      - Changing the block: changing.md
  - Using models:
      - Generating: generating.md
      - Other libraries' models: other-libraries.md
      - Files and limits: files.md
      - Tracing activations: tracing.md
  - Training and measuring:
      - Training: training.md
      - Comparing architectures: comparing.md
      - Speed and hardware: speed.md
  - Reference:
      - Config: reference/config.md
      - Blocks and stacks: reference/blocks.md
      - Attention, masks and positions: reference/attention.md
      - Linears, norms, FFN and experts: reference/layers.md
      - Mixers: reference/mixers.md
      - Whole models: reference/models.md
      - Changing and inspecting: reference/changing.md
      - Generating: reference/generating.md
      - Training and sharding: reference/training.md
      - Comparing architectures: reference/comparing.md
      - Fine-tuning: reference/fine-tuning.md
      - Files and published models: reference/files.md
      - Flax modules: reference/flax.md
  - Project:
      - Changelog: changelog.md
      - Contributing: contributing.md

not_in_nav: /source/
exclude_docs: /ruff.toml

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site fetches nothing from other hosts.
  icon:
    logo: material/cube-outline
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo

extra_css: [extra.css]
hooks: [mkdocs_hooks.py]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {ignore_init_summary: true, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "!^setup$"]
            heading_level: 2
            line_length: 72
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: true
            show_root_heading: true
            show_source: false
