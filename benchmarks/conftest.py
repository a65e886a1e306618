"""The options of `moehunt bench`, for pytest-benchmark."""

import pytest
import torch

from moehunt.cases import benchmarks
from moehunt.cases.errors import InvalidInput

ON_GPU = torch.cuda.is_available()
# A CPU can time neither Triton's kernels nor, in reasonable time, real layers.
DEFAULTS = {
    "target": ["triton" if ON_GPU else "torch"],
    "shape": benchmarks.DEFAULT_SHAPES if ON_GPU else ["16x2x256x128"],
    "format": benchmarks.DEFAULT_FORMATS,
    "tokens": benchmarks.DEFAULT_TOKENS if ON_GPU else [1, 16, 128],
    "routing": benchmarks.DEFAULT_ROUTINGS,
}


def pytest_addoption(parser):
    group = parser.getgroup("moehunt", "what to time, as in `moehunt bench`")
    for name, default in DEFAULTS.items():
        group.addoption(f"--{name}", action="append", help=f"default: {','.join(map(str, default))}")
    group.addoption("--tp", type=int, default=1, help="time one of so many tensor-parallel ranks")


def pytest_generate_tests(metafunc):
    def chosen(name):
        given = metafunc.config.getoption(name) or ()
        return [value for each in given for value in each.split(",")] or DEFAULTS[name]

    try:
        found = benchmarks.cells(
            *map(chosen, ("shape", "format", "tokens", "routing")), metafunc.config.option.tp
        )
    except InvalidInput as error:
        pytest.fail(str(error), pytrace=False)
    metafunc.parametrize("cell", found, ids=lambda cell: str(cell.name))
    metafunc.parametrize("target", chosen("target"))


def pytest_benchmark_update_machine_info(machine_info):
    """A comparison with a saved run then warns of another GPU."""
    machine_info["gpu"] = torch.cuda.get_device_name() if ON_GPU else None
