site_name: neuroevo
site_description: Certified cascades in front of your model, and evolution of networks for any fitness.
use_directory_urls: false  # so that the site opens from a folder, with no server

theme:
  name: readthedocs
  highlightjs: false  # it would load from another host
extra_css: [site.css]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Overview: index.md
  - Start: [tutorial.md, supported.md, running.md]
  - Cascades: [cascade.md, own-data.md, kinds.md, text.md, tables.md, production.md, deploy.md]
  - Evolution: [fitness.md, control.md, designers.md, optimisers.md]
  - Develop: [extending.md, architecture.md]
  - Reference: [results.md, glossary.md, settings.md, api.md, methods.md, CHANGELOG.md]

hooks: [docs/site_hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
