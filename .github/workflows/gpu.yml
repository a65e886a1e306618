name: gpu

# There is no pull_request trigger: a fork's code must never reach a self-hosted runner.
# A pull request from a branch of this repository shows the result of its push.
on:
  push:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gpu:
    if: ${{ !github.event.repository.fork || github.event_name == 'workflow_dispatch' }}
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: python3 -m venv .venv && .venv/bin/pip install -q -e '.[dev]'
      - run: .venv/bin/nox -s gpu
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: runs
          path: |
            .moehunt/runs
            .moehunt/logs
          include-hidden-files: true
          if-no-files-found: ignore
