# From the repository's root: conda env create -f environment.yml
name: watchstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - ipywidgets
  - jupyterlab
  - seaborn
  - pip:
      - pytorch-lightning
      - rsl-rl-lib==5.5.1
      - -e .[dev]
