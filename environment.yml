# The whole lab, about 8 GB, on Linux. From the repository's root: conda env create -f environment.yml
# Where Isaac Lab does not install, as on a Mac, delete its line and `isaac` from the last one.
name: watchstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - uv
  - ipywidgets
  - jupyterlab
  - seaborn
  - pip:
      - isaaclab==3.0.0
      - pytorch-lightning
      - rsl-rl-lib==5.5.1
      - -e .[dev,isaac]
