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
  - getting-started.md
  - Run a model:
      - viewing.md
      - onnxruntime.md
      - language-models.md
      - quantized.md
      - tabular.md
      - cli.md
  - Tune it:
      - fine-tuning.md
      - training.md
      - quantizing.md
  - Differentiate it:
      - derivatives.md
      - pytorch-and-jax.md
  - Edit or build one:
      - editing.md
      - graphs.md
      - ops.md
      - layers.md
      - op-table.md
      - Five ops in pictures:
          - Overview: illustrated/index.md
          - illustrated/im2col.md
          - illustrated/size-at.md
          - illustrated/pooling.md
          - illustrated/lrn.md
          - illustrated/upsampling3d.md
      - custom-ops.md
      - from-nd4j.md
  - Load and save:
      - onnx.md
      - onnx-coverage.md
      - tensorflow.md
      - tensorflow-coverage.md
      - nd4j.md
      - shapes.md
      - export.md
      - archive.md
  - Deploy it:
      - performance.md
      - safety.md
      - limits.md
  - changelog.md
  - Work on samediff:
      - architecture.md
      - contributing.md
