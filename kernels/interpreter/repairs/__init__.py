"""The patches to Triton's interpreter, in installation order: a later one may wrap an earlier one."""

from moehunt.kernels.interpreter.repairs import (
    atomics,
    bounds,
    casts,
    dots,
    elementwise,
    language,
    launch,
    libdevice,
    poison,
    reductions,
    speedups,
    syntax,
)

REPAIRS = (
    language,
    launch,
    syntax,
    casts,
    elementwise,
    dots,
    libdevice,
    reductions,
    atomics,
    poison,
    speedups,
    bounds,  # after speedups, whose gather relies on its check
)


def install() -> None:
    for repair in REPAIRS:
        repair.install()
