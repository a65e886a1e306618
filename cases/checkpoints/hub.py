"""One layer of a model on the Hugging Face Hub, fetched by byte range into a cached folder."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from moehunt.cases.checkpoints.folder import (
    CONFIG,
    INDEX,
    SIDE_CONFIGS,
    SINGLE,
    block_prefix,
    first_supported,
    weight_map,
)
from moehunt.cases.checkpoints.header import Entry, header_bytes, read_header
from moehunt.cases.checkpoints.model_config import parse_config
from moehunt.cases.errors import InvalidCheckpoint, InvalidInput
from moehunt.cases.files import read_object

CHUNK_BYTES = 64 * 2**20


def fetch_layer(repo: str, layer: int | None) -> Path:
    """A cached local checkpoint with the config of `repo` and one MoE `layer`, by default the first."""
    with _hub_errors(repo):
        return _fetch(repo, layer)


def fetch_config(repo: str) -> Path:
    """The cached config.json of `repo`, with its quantization tool's extra file beside it, if it has one."""
    with _hub_errors(repo):
        config = Path(hub.hf_hub_download(repo, CONFIG))
        revision = config.parent.name
        for name in set(SIDE_CONFIGS).intersection(hub.HfApi().list_repo_files(repo, revision=revision)):
            hub.hf_hub_download(repo, name, revision=revision)
        return config


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise InvalidInput(f"{repo} is neither a folder nor a model that the hub lets you read") from error
    except InvalidInput:
        raise
    except Exception as error:  # the hub's client passes on its HTTP library's own errors
        reason = str(error).strip().partition("\n")[0]
        raise InvalidInput(f"{repo} is not a folder, and the hub did not serve it: {reason}") from error


def _fetch(repo: str, layer: int | None) -> Path:
    config = Path(hub.hf_hub_download(repo, CONFIG))
    revision = config.parent.name
    layers = hub.cached_assets_path("moehunt", namespace=repo, subfolder=revision)
    if (layers / f"layer-{layer}").exists():
        return layers / f"layer-{layer}"
    model = parse_config(read_object(config))
    family = model.family
    present = hub.HfApi().list_repo_files(repo, revision=revision)

    def read(file: str, start: int, count: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        url = hub.hf_hub_url(repo, file, revision=revision)
        with hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=60
        ) as reply:
            reply.raise_for_status()
            if reply.status_code != 206 or len(content := reply.read()) != count:
                raise InvalidCheckpoint(
                    f"the hub did not serve bytes {start} to {start + count} of {repo}/{file}"
                )
        return content

    @cache
    def header(file: str) -> dict[str, Entry]:
        return read_header(lambda start, count: read(file, start, count))

    if INDEX in present:
        files = weight_map(Path(hub.hf_hub_download(repo, INDEX, revision=revision)))
    elif SINGLE in present:
        files = dict.fromkeys(header(SINGLE), SINGLE)
    else:
        raise InvalidCheckpoint(f"{repo} has no {SINGLE}; pickled weights are never read")
    layer = first_supported(files, model) if layer is None else layer
    folder, prefix = layers / f"layer-{layer}", block_prefix(files, family, layer)
    if folder.exists():
        return folder
    wanted = (prefix,) if family.block else tuple(f"{prefix}{module}." for module in family.modules)
    entries = {name: header(file)[name] for name, file in files.items() if name.startswith(wanted)}
    # Widest elements first, so that every tensor stays aligned.
    entries = dict(
        sorted(entries.items(), key=lambda item: (-_element_size(item[1]), files[item[0]], item[1].start))
    )
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "layer")
        partial.mkdir()
        for name in (CONFIG, *(name for name in SIDE_CONFIGS if name in present)):
            shutil.copyfile(hub.hf_hub_download(repo, name, revision=revision), partial / name)
        with (partial / SINGLE).open("wb") as out:
            out.write(header_bytes(entries))
            for file, start, end in _runs(
                [(files[name], each.start, each.end) for name, each in entries.items()]
            ):
                for at in range(start, end, CHUNK_BYTES):
                    out.write(read(file, at, min(CHUNK_BYTES, end - at)))
        if not folder.exists():  # another process may have finished first
            partial.rename(folder)
    return folder


def _element_size(entry: Entry) -> int:
    return (entry.end - entry.start) // max(1, math.prod(entry.shape))


def _runs(spans: list[tuple[str, int, int]]) -> Iterator[tuple[str, int, int]]:
    """Join spans that follow each other in one file."""
    file, start, end = spans[0]
    for next_file, next_start, next_end in spans[1:]:
        if (next_file, next_start) != (file, end):
            yield file, start, end
            file, start = next_file, next_start
        end = next_end
    yield file, start, end
