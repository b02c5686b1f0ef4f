site_name: obsray
site_description: A distributed Python runtime with Ray's API, built around observability
site_dir: build/site
use_directory_urls: false
strict: true
exclude_docs: |
  /*.py
  __pycache__/
hooks: [docs/hooks.py]

# Each of these fails the build. A new page of docs/ must therefore be added to `nav`.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_style: null
            filters: ["!^_"]
            group_by_category: false
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            show_source: false

# docs/hooks.py adds the Python API at the end.
nav:
  - Start here: index.md
  - Overview: overview.md
  - tutorial.md
  - Running work:
      - core.md
      - stopping.md
      - graphs.md
      - clusters.md
      - remote-driver.md
      - heads.md
      - jobs.md
      - sharing.md
      - runtime-environments.md
      - autoscaler.md
      - security.md
  - Finding out what happened:
      - why.md
      - findings.md
      - profiles.md
      - usage.md
      - notifications.md
      - reports.md
      - debugging.md
      - notebooks.md
      - events.md
      - history.md
      - archive.md
      - dashboard.md
      - state-api.md
  - Using your own monitoring:
      - export.md
      - metrics.md
      - traces-and-logs.md
      - grafana.md
  - Libraries:
      - serve.md
      - serve-deploying.md
      - serve-operating.md
      - data.md
      - data-values.md
      - data-failures.md
      - data-plans.md
      - data-tables.md
      - train.md
      - frameworks.md
      - tensors.md
      - tune.md
      - rllib.md
  - Coming from Ray:
      - ray-compatibility.md
      - ray-libraries.md
      - ray-bridge.md
  - Reference:
      - glossary.md
      - guarantees.md
      - performance.md
      - reference.md
      - CHANGELOG.md
  - Working on obsray:
      - architecture.md
      - CONTRIBUTING.md
