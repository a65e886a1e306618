"""How often the nightly finds a step and how often it is falsely red. Run it for the figures in the docs."""

import argparse
from collections import Counter

import numpy as np

from moehunt.reports.history.steps import MAX_MEASUREMENTS, TIME, StepDetector


def night(samples, measure):
    """Fills in the last night as the nightly does, and gives the series that turn it red."""
    rows = watched = list(range(len(samples)))
    counts = np.zeros(len(samples), int)
    for repeat in range(MAX_MEASUREMENTS):
        samples[rows, -1, counts[rows]] = measure(rows)
        counts[rows] += 1
        detector = StepDetector(samples[:, :, : np.isfinite(samples).any((0, 1)).sum()], TIME)
        if not (rows := [row for row in watched if detector.needs_repeat(row)]):
            break
        watched = watched if repeat else rows
    repeated = np.flatnonzero(detector.counts[:, -1] > 1)
    return {
        row for row in repeated if (step := detector.new_increase(row)) and detector.is_confirmed(row, step)
    }


def history(seed, *, nights, series=100, noise=0.02, lasting=0.0, step=0.05, starts=()):
    """Series i slows on night starts[i]. The `lasting` fraction of the variance persists all night."""
    random, tally = np.random.default_rng(seed), Counter()
    samples = np.full((series, nights, MAX_MEASUREMENTS), np.nan)
    start, found = np.array([*starts, *[nights] * (series - len(starts))]), set()
    sizes = np.broadcast_to(noise, series)
    for now in range(nights):
        levels = np.where(now >= start, 1 + step, 1) * np.exp(random.normal(0, sizes * lasting**0.5))

        def measure(rows, levels=levels):
            return levels[rows] * np.exp(random.normal(0, sizes[rows] * (1 - lasting) ** 0.5))

        red = night(samples[:, : now + 1], measure)
        true = {row for row in red if now >= start[row]} - found
        found |= true
        tally["nights"] += 1
        tally["falsely red"] += bool(red - true)  # a step that is raised a second time counts too
        tally["found"] += len(true)
        tally["found at once"] += sum(now == start[row] for row in true)
        tally["repeats"] += np.isfinite(samples[:, now, 1:]).sum()
    return tally + Counter(steps=len(starts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lasting", type=float, default=0.0)
    options = parser.parse_args()
    total = Counter()
    for seed in range(options.seed, options.seed + options.histories):
        total += history(seed, nights=60, lasting=options.lasting, starts=range(14, 54))
    print(
        *(
            f"{name}: {total[name]}"
            for name in ("steps", "found at once", "found", "nights", "falsely red", "repeats")
        ),
        sep="\n",
    )
