name: compare

on:
  pull_request:
    paths: ["kernels/**", ".github/actions/compare/**"]

permissions:
  contents: read

concurrency:
  group: compare-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 25
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python3 -m venv .venv && .venv/bin/pip install -q -e .
      - uses: ./.github/actions/compare
        with:
          python: .venv/bin/python
          flags: --time=10m
