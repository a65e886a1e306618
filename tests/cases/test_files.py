"""The atomic write, and typos in stored keys."""

import msgspec
import pytest

from moehunt.cases.errors import InvalidInput, find_typo
from moehunt.cases.files import write_atomically
from moehunt.cases.versioned import decode


def test_a_rewritten_file_keeps_its_mode(tmp_path):
    path = tmp_path / "new" / "file"
    write_atomically(path, "é\n")
    assert path.read_bytes() == "é\n".encode()
    path.chmod(0o640)
    write_atomically(path, b"\xff\r\n")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"\xff\r\n", 0o640)


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(InvalidInput, match="cannot write"):
        write_atomically(tmp_path / "folder", "text")
    assert [each.name for each in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize(
    ("name", "other", "is_typo"),
    [
        ("kind", "knid", True),
        ("dtype", "DTYPE", True),
        ("mlp_hidden_act", "mamba_hidden_act", False),
        ("n_routed_experts", "n_shared_experts", False),
        ("hidden_act", "hidden_size", False),
        ("moe_latent_size", "moe_hidden_size", False),
    ],
)
def test_a_typo_is_told_from_another_key(name, other, is_typo):
    assert find_typo(name, [other]) == (other if is_typo else None)


def test_keys_are_checked_by_their_stored_spelling():
    class Record(msgspec.Struct, forbid_unknown_fields=True):
        error_ratio: float = msgspec.field(name="share")

    header = {"format": "moehunt-known", "version": 1}
    assert decode(header | {"share": 2.0}, "moehunt-known", Record) == Record(2.0)
    with pytest.raises(InvalidInput, match="did you mean 'share'"):
        decode(header | {"shaer": 2.0}, "moehunt-known", Record)
