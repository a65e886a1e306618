"""Every repair, in the order of installing: a later one may wrap an earlier one."""

from moehunt.kernels.interpreter import (
    atomics,
    bounds,
    casts,
    dots,
    elementwise,
    language,
    launch,
    poison,
    reductions,
    syntax,
)

REPAIRS = (language, launch, syntax, casts, elementwise, dots, reductions, atomics, poison, bounds)


def install() -> None:
    for repair in REPAIRS:
        repair.install()
