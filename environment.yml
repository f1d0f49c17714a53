# The whole lab, about 8 GB, on Linux. From the repository's root: conda env create -f environment.yml
# Where Isaac Lab does not install, as on a Mac, delete its line and `isaac` from the last one; on Arm Linux, `deploy` too.
name: watchstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - uv
  - pip:  # all from one source: PyPI's torch loads the system's C++ library, which conda's scipy cannot use
      - ipywidgets
      - isaaclab==3.0.0
      - jupyterlab
      - pytorch-lightning
      - rsl-rl-lib==5.5.1
      - seaborn
      - -e .[dev,deploy,isaac]
