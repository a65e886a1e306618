"""Values as Python source. What is too long to read goes into an archive."""

import base64
import io
import json
import textwrap
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_LISTED = 128  # elements
_LONGEST_LISTED_FILE = 4000  # bytes
_LARGEST_EMBEDDED = 2**22  # bytes; a larger archive becomes a file beside the script
_WIDTH = 110


class Expression:
    """A value that only the running script has."""

    def __init__(self, source: str) -> None:
        self._source = source

    def __repr__(self) -> str:
        return self._source


class Literals:
    """Spells values as source, and collects the large tensors for one archive."""

    def __init__(self) -> None:
        self._packed: dict[str, bytes] = {}

    def of(self, name: str, value: Any, device: str = "DEVICE") -> str:
        if isinstance(value, dict):
            items = (f'"{key}": {self.of(f"{name}.{key}", each, device)}' for key, each in value.items())
            return "{" + ", ".join(items) + "}"
        if not isinstance(value, Tensor):
            return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)
        value, shape = value.detach().cpu().contiguous(), list(value.shape)
        if not value.numel():
            return f"torch.zeros({shape}, dtype={value.dtype}, device={device})"
        if value.numel() > _MOST_LISTED:
            self._packed[name] = value.flatten().view(torch.uint8).numpy().tobytes()
            return f'unpacked(ARCHIVE, "{name}", {value.dtype}, {shape}, {device})'
        numbers = _numbers(value)
        if len(numbers) > _WIDTH // 2:
            return f"torch.tensor(\n{_indented(numbers + ',')}\n    dtype={value.dtype}, device={device},\n)"
        return f"torch.tensor({numbers}, dtype={value.dtype}, device={device})"

    def of_file(self, name: str, path: Path) -> str:
        content = path.read_bytes()
        if path.suffix == ".json" and len(content) <= _LONGEST_LISTED_FILE:
            return f"rb'''{content.decode('ascii')}'''"
        self._packed[name] = content
        return f'packed_file(ARCHIVE, "{name}")'

    def archive(self, beside: Path) -> str:
        """The statement that defines ARCHIVE, if anything was packed. A large one is written to `beside`."""
        if not self._packed:
            return ""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in self._packed.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
        if buffer.tell() > _LARGEST_EMBEDDED:
            beside.parent.mkdir(parents=True, exist_ok=True)
            beside.write_bytes(buffer.getbuffer())
            return f"ARCHIVE = Path(__file__).with_name({beside.name!r})"
        text = base64.encodebytes(buffer.getvalue()).decode()
        return f'# The rest, as a zip file of raw bytes.\nARCHIVE = BytesIO(b64decode("""\n{text}"""))'


def source_literal(source: str) -> str:
    """Python source as bytes, readable where its quotes allow."""
    return f"r'''{source}'''.encode()" if "'''" not in source else repr(source.encode())


def table(name: str, entries: list[str], docstring: str = "") -> str:
    """A function that makes a dict afresh. Each entry is `key=value,`."""
    head = f"def {name}():\n" + (f'    """{docstring}"""\n' if docstring else "")
    return head + "    return dict(\n" + textwrap.indent("\n".join(entries), " " * 8) + "\n    )"


def _numbers(value: Tensor) -> str:
    """Each with digits enough to give the same bits."""
    if value.dim():
        return f"[{', '.join(map(_numbers, value))}]"
    number = value.item()
    if value.dtype == torch.float32 and np.float32(float(short := str(np.float32(number)))) == number:
        return short
    return repr(number)


def _indented(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH - 8, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
    )
