site_name: samediff
site_dir: build/manual
strict: true
use_directory_urls: false  # so that the pages open from the disk; searching needs `mkdocs serve`
exclude_docs: "*.py*"
hooks: [docs/hooks.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: readthedocs
  sticky_navigation: false
  highlightjs: false  # it would come from another host; Pygments colours the code instead
extra_css: [manual.css]

markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Guides:
      - getting-started.md
      - viewing.md
      - fine-tuning.md
      - language-models.md
      - quantized.md
      - editing.md
      - graphs.md
      - custom-ops.md
      - cli.md
      - onnxruntime.md
      - tabular.md
      - from-nd4j.md
  - Reference:
      - training.md
      - ops.md
      - layers.md
      - Five ops in pictures:
          - Overview: illustrated/index.md
          - illustrated/im2col.md
          - illustrated/size-at.md
          - illustrated/pooling.md
          - illustrated/lrn.md
          - illustrated/upsampling3d.md
      - op-table.md
  - Files:
      - onnx.md
      - shapes.md
      - export.md
      - onnx-coverage.md
      - tensorflow.md
      - tensorflow-coverage.md
      - nd4j.md
      - archive.md
  - About:
      - architecture.md
      - performance.md
      - safety.md
      - limits.md
      - contributing.md
