name: moehunt compare
description: Runs the same cases through a pull request's MoE kernel and its base's, and says what changed.

inputs:
  target:
    description: The target, such as kernel.py:my_moe. By default that of [tool.moehunt].
    default: ""
  against:
    description: >-
      The old revision. On a pull request, HEAD is the merge commit, so the default is the base.
      Check out with a fetch-depth of 2.
    default: HEAD^
  flags:
    description: More arguments of `moehunt compare`, one on each line, such as --time=5m. No shell reads them.
    default: ""
  python:
    description: The interpreter that has the target's dependencies. moehunt is installed there if it is missing.
    default: python3
  working-directory:
    description: Where the command runs.
    default: .
  artifact:
    description: The name under which the run's folder is uploaded. Each job of a matrix needs its own.
    default: moehunt-compare

outputs:
  markdown:
    description: The path of compare.md, for a step that posts it as a comment.
    value: ${{ steps.compare.outputs.folder }}/compare.md

runs:
  using: composite
  steps:
    - id: compare
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        TARGET: ${{ inputs.target }}
        AGAINST: ${{ inputs.against }}
        FLAGS: ${{ inputs.flags }}
        PYTHON: ${{ inputs.python }}
      run: bash "$GITHUB_ACTION_PATH/compare.sh"
    - if: ${{ always() && steps.compare.outputs.folder }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.compare.outputs.folder }}
        if-no-files-found: ignore
