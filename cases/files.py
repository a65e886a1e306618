"""JSON files: read as editors save them, written whole or not at all."""

import json
import os
from pathlib import Path
from typing import Any

from moehunt.cases.errors import InvalidInput

MAX_BYTES = 2**28  # the shard indexes of the largest models have tens of MiB


def read_object(path: Path) -> dict[str, Any]:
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


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    except (FileExistsError, NotADirectoryError) as error:
        raise InvalidInput(f"cannot write {path}: a part of its path is a file, not a folder") from error
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from error


def write_object(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")
