"""The pytest plugin. Every pytest run loads it, so the rest of moehunt is imported only on use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from moehunt.harness.testing.running import ModuleRunner

_FLAGS = {
    "examples": (int, "Stop each hunt after judging this many cases."),
    "time": (str, "Stop each hunt after this long, as in 90s or 5m."),
    "seed": (int, "The same seed draws the same cases."),
    "device": (str, "cpu, cuda or cuda:N."),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("moehunt")
    for name, (kind, meaning) in _FLAGS.items():
        group.addoption(f"--moehunt-{name}", type=kind, metavar=name.upper(), help=meaning)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "moehunt: a test made by moehunt.harness.testing.hunt")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker("moehunt")
    if mark is None or "moehunt_item" not in metafunc.fixturenames:
        return
    from moehunt.cases.errors import InvalidInput
    from moehunt.harness.testing.collecting import collect

    config, definition = metafunc.config, metafunc.definition
    flags = {name: value for name in _FLAGS if (value := config.getoption(f"moehunt_{name}")) is not None}
    try:
        items = collect(mark.kwargs, flags, definition.path.parent, config.invocation_params.dir)
    except InvalidInput as error:
        raise pytest.Collector.CollectError(f"moehunt: {definition.name}: {error}") from error
    metafunc.parametrize("moehunt_item", items, ids=[item.name for item in items])


@pytest.fixture(scope="module")
def moehunt_runner(pytestconfig: pytest.Config) -> Iterator["ModuleRunner"]:
    """Internal to moehunt: the worker processes of a module's tests."""
    from moehunt.harness.testing.running import ModuleRunner

    runner = ModuleRunner(getattr(pytestconfig, "workerinput", {}).get("workercount", 1))
    yield runner
    runner.close()
