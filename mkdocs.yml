site_name: disco
site_dir: dist/site
use_directory_urls: false
theme:
  name: material
  font: false # So the site fetches nothing.
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
plugins:
  - search:
      separator: '[\s\-.,:;=()\[\]"/]+' # So `Environment.reset(task)` is found by each word.
hooks: [docs/make_site.py]
extra_css: [site/names.css]
extra_javascript: [site/search.js]
exclude_docs: |
  *.py
  !guides/*_loop.py
  *.txt
  __pycache__
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - guides/use_rule.md
      - own_loop.md
      - guides/specialize.md
      - guides/own_environment.md
      - guides/first_rule.md
      - tutorial.md
      - guides/own_loss.md
      - guides/own_rule.md
      - guides/change_the_method.md
      - guides/study.md
      - guides/language_model.md
      - long_runs.md
  - Concepts:
      - method.md
      - architecture.md
      - rules.md
      - discovery.md
      - agents.md
      - environments.md
      - rollouts.md
      - evaluation.md
      - traces.md
      - formats.md
  - Measurements:
      - results.md
      - benchmarks.md
      - performance.md
  - Reference:
      - reference.md
      - api.md
