# conda env create -f environment.yml && conda activate dtensor-explore && jupyter lab notebooks
name: dtensor-explore
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pytorch-cpu>=2.13
  - anywidget>=0.9
  - z3-solver>=4.13
  - cloudpickle
  - ipywidgets>=8
  - jupyterlab>=4
  - loky>=3.4
  - matplotlib-base>=3.8
  - numpy>=1.26
  - pandas>=2.2
  - psutil
  - pyarrow>=15
  - tqdm
  - pip
  - pip:
      - expecttest
      - --editable .
