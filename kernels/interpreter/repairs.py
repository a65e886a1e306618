"""Every repair, in the order of installing: a later one may wrap an earlier one."""

from moehunt.kernels.interpreter import (
    atomics,
    bounds,
    casts,
    dots,
    elementwise,
    fast_loads,
    fast_operators,
    fast_types,
    language,
    launch,
    libdevice,
    poison,
    reductions,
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
    fast_loads,
    bounds,
    fast_types,
    fast_operators,
)


def install() -> None:
    for repair in REPAIRS:
        repair.install()
