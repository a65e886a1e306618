"""Whether a long hunt's memory stays level: `python benchmarks/memory.py TARGET`. Linux only.

Exit 1 if the hunt and its workers together end over 20% above what they held after a tenth of the cases.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import psutil

from moehunt.harness.cli.common.running import running
from moehunt.harness.config.options import RunOptions
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.session import explore

ALLOWED_GROWTH = 0.2
STEPS = 10


def held(pid: int) -> float:
    """MiB that no file backs. A page that forked processes share counts once among them."""
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except (FileNotFoundError, ProcessLookupError):  # a worker that was just replaced
        return 0.0
    return sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+) kB", rollup, re.M))) / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--examples", type=int, default=10_000)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows: list[tuple[float, float, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        setup = RunOptions(target=options.target, workers=options.workers, out=Path(folder))
        with running("hunt", setup, Baseline.of(options.target), seed=options.seed) as engine:

            def measure() -> None:
                judged = engine.run.counts.judged
                if judged * STEPS >= options.examples * (len(rows) + 1):
                    engine.pool.wait_until_idle()  # or the figure is that of whichever case is running
                    hunt = held(os.getpid())
                    workers = sum(held(each.pid) for each in psutil.Process().children(recursive=True))
                    rows.append((hunt, workers, hunt + workers))
                    print(f"{judged:>8,}", *(f"{each:9.1f}" for each in rows[-1]), flush=True)

            print(f"{'cases':>8} {'hunt':>9} {'workers':>9} {'together':>9}  (MiB)")
            for _ in explore(engine, engine.spaces, Limits(examples=options.examples), options.seed):
                measure()
    if len(rows) < STEPS:
        sys.exit("the hunt ended early")
    growth = [last / first - 1 for first, last in zip(rows[0], rows[-1], strict=True)]
    print(f"{'growth':>8}", *(f"{each:+9.1%}" for each in growth))
    return int(growth[-1] > ALLOWED_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
