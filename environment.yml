# Versions stand in the two pyproject.toml files. conda-forge supplies Python, and a torch without CUDA's gigabytes.
name: ortlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - torchvision=*=cpu* # Only an oracle, for tests and benchmarks.
  - pip
  - pip:
      - -e .[test]
