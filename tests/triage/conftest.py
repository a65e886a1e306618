import pytest

from .local_hunts import DICE, Hunts


@pytest.fixture
def hunts(tmp_path):
    DICE.seed(0)
    return Hunts(tmp_path)
