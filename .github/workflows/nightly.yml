name: nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:

permissions: {}

# Two runs at once would share the GPU and race for the history.
concurrency: nightly

env:
  HISTORY: nightly-history # the branch that keeps the run folders

jobs:
  night:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 360
    permissions:
      contents: write
    outputs:
      page: ${{ steps.page.outcome }}
    steps:
      - uses: actions/checkout@v5
      - name: Fetch the history
        id: history
        run: |
          git config user.name "$GITHUB_ACTOR"
          git config user.email "$GITHUB_ACTOR@users.noreply.github.com"
          found=$(git ls-remote origin "refs/heads/$HISTORY")
          if [ -n "$found" ]; then
            git fetch --depth 1 origin "refs/heads/$HISTORY"
            start=FETCH_HEAD
          else
            start=$(git commit-tree -m "Begin the history" "$(git mktree </dev/null)")
          fi
          git worktree prune
          git worktree add --detach .moehunt/runs "$start"
      - run: python3 -m venv .venv && .venv/bin/pip install -q -e '.[dev]'
      # vLLM brings DeepGEMM, Humming, triton_kernels and its own torch. The other two ask for other pins.
      - name: Install the peers
        run: |
          .venv/bin/pip install -q vllm==0.35.0
          .venv/bin/pip install -q --no-deps flashinfer-python==0.7.8 sonic-moe==0.1.2.post1
      - name: Hunt, time and plant the faults
        run: >-
          .venv/bin/nox -s nightly -- --device cuda
          --format bf16,fp8-block,fp8-channel,int4 --peer triton-function --all-peers
          --out .moehunt/site/index.html --summary "$GITHUB_STEP_SUMMARY"
      - name: Keep the history
        if: ${{ always() && steps.history.outcome == 'success' }}
        working-directory: .moehunt/runs
        run: |
          find . -name '*.json' -exec git add -- {} +
          git diff --cached --quiet || git commit -q -m "Add the night of $GITHUB_SHA"
          git push origin "HEAD:refs/heads/$HISTORY"
      - uses: actions/upload-pages-artifact@v4
        id: page
        if: ${{ !cancelled() && hashFiles('.moehunt/site/index.html') != '' }}
        with:
          path: .moehunt/site

  # The page is also published after a failed run, which is when people read it.
  publish:
    needs: night
    if: ${{ !cancelled() && needs.night.outputs.page == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - uses: actions/deploy-pages@v4
        id: deployment
