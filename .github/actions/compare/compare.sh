#!/bin/bash
# The action's one step. Its inputs come as variables, so that no shell reads a branch's or a target's name.
set -euo pipefail

if ! "$PYTHON" -P -c "import moehunt.harness.compare" 2>/dev/null; then
    "$PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH/../../.."
fi

folder=$(mktemp -d "$RUNNER_TEMP/moehunt-compare-XXXXXX")
echo "folder=$folder" >>"$GITHUB_OUTPUT"
arguments=("--against=$AGAINST" "--out=$folder")
while read -r flag; do
    if [[ -n $flag ]]; then arguments+=("$flag"); fi
done <<<"$FLAGS"
if [[ -n $TARGET ]]; then arguments+=(-- "$TARGET"); fi

# The log quotes the target's messages, which the runner must not take for its own commands.
token=$("$PYTHON" -P -c "import secrets; print(secrets.token_hex())")
echo "::stop-commands::$token"
code=0
"$PYTHON" -P -m moehunt.harness compare "${arguments[@]}" || code=$?
echo "::$token::"

if [[ -f $folder/compare.md ]]; then
    cat "$folder/compare.md" >>"$GITHUB_STEP_SUMMARY"
else
    printf '## moehunt compare: not run\n\nIt exited with code %s; the log says why.\n' "$code" >>"$GITHUB_STEP_SUMMARY"
fi
exit "$code"
