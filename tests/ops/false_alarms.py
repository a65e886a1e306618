"""Three correct backward passes on a hunt's cases. Run it for the figures in the docs.

Its arguments are a number of cases and a seed.
The three share each case's reference, which takes most of a hunt's time.
"""

import sys
from collections import Counter
from functools import cache
from itertools import chain
from pathlib import Path

import torch

from moehunt.cases.search.strategies import draw_partial_cases
from moehunt.cases.search.sweep import Sweep
from moehunt.harness.execute.builders import target_of
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.faults import torch_layer
from moehunt.harness.jobs import CheckJob
from moehunt.harness.targets.resolve import import_target

FILE = Path(__file__).parents[1] / "targets" / "training.py"
NAMES = ("in_fp32", "eager", "by hand")


class SharingRunner(CaseRunner):
    latest = None

    def op_for(self, job):
        if self.latest is None or self.latest.case != job.case:
            self.latest = super().op_for(job)
            self.latest.next_call = cache(self.latest.next_call)
        return self.latest


def main(count, seed):
    torch.set_num_threads(1)
    functions = [*(import_target(f"{FILE}:{name}")[0] for name in NAMES[:2]), torch_layer.layer]
    runner = SharingRunner([target_of(each, "cpu") for each in functions], "cpu")
    space = runner.targets[0].signature.space().narrowed({"backward": (True,)})
    partials, outcomes = draw_partial_cases(space, seed), {name: Counter() for name in NAMES}
    for case in chain(Sweep(space, partials, seed).round(), filter(None, map(space.nearest_valid, partials))):
        for index, name in enumerate(NAMES):
            verdict = runner.run(CheckJob(case, index))
            outcomes[name][verdict.outcome] += 1
            if verdict.failure:
                print(name, case, verdict.failure.summary, verdict.failure.evidence, sep="\n  ", flush=True)
        judged = min(each["passed"] + each["failed"] for each in outcomes.values())
        if judged % 250 == 0 or judged == count:
            print(outcomes, flush=True)
        if judged == count:
            break
    return int(any(each["failed"] for each in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
