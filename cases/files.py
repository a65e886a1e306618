"""Reading JSON files, and writing any file atomically."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from moehunt.cases.errors import InvalidInput

MAX_BYTES = 2**28  # the shard indexes of the largest models have tens of MiB


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in the file at `path`. Anything else raises `InvalidInput`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        content = json.loads(path.read_bytes())  # from bytes, json handles a byte-order mark and UTF-16
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InvalidInput(f"{path} does not hold a JSON object")
    return content


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replaces the file at `path` whole or not at all. An existing file keeps its permissions.

    Args:
        path: Its folders are created. A symbolic link is replaced, so resolve it to write through it.
        content: Text is written as UTF-8.
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    except (FileExistsError, NotADirectoryError) as error:
        raise InvalidInput(f"cannot write {path}: a part of its path is a file, not a folder") from error
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):  # it is gone already, unless the write failed
            partial.unlink()


def write_object(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")
