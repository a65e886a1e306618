name: engines

on:
  schedule:
    - cron: "41 2 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  layer:
    strategy:
      fail-fast: false
      matrix:
        engine: [vllm, sglang]
        # The same cases show a change in moehunt or a dependency. New ones look for bugs that are not known.
        cases: [same, new]
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      ENGINE: ${{ matrix.engine }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -q torch==2.13.0 pytest -e .
      - run: .ci/engine "$ENGINE" "$RUNNER_TEMP/$ENGINE"
      - run: pytest tests/adapters/test_public_bugs.py
        if: matrix.cases == 'same'
        env:
          MOEHUNT_ENGINES: ${{ runner.temp }}
      - run: moehunt hunt "$ENGINE-layer" --python "$RUNNER_TEMP/$ENGINE" --workers 1 --examples 60 --seed 1
        if: matrix.cases == 'same'
      - run: moehunt hunt "$ENGINE-layer" --python "$RUNNER_TEMP/$ENGINE" --time 45m
        if: matrix.cases == 'new'
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.engine }}-${{ matrix.cases }}
          path: .moehunt/runs
          include-hidden-files: true
