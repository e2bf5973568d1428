name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.14", target: test}
          - {python: "3.15", target: test}
          - {python: "3.12", target: test-py312}
    env:
      # The runner has no GPU, and little room for PyTorch's CUDA build.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: "**/pyproject.toml"
      - uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface/hub
          key: encoders-${{ hashFiles('vitimm_core/config/vision.py', 'vitimm_core/config/train.py') }}
      - run: make ${{ matrix.target }} PYTHON=python
