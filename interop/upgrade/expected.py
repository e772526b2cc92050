"""What is kept beside the stores. Messages are in their wire form, which outlasts the names of fields."""

import json
import lzma
from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

FILE = "expected.json.xz"


@dataclass
class Expected:
    stopped_at: float
    # By case, what its workers and clients held: task tokens, run ids and keys.
    held: dict[str, dict[str, Any]]
    # By site, the release's answers just before it stopped.
    surveys: dict[str, dict[str, bytes]]

    def save(self, folder: Path) -> None:
        text = json.dumps(asdict(self), indent=1, default=lambda raw: {"base64": b64encode(raw).decode()})
        (folder / FILE).write_bytes(lzma.compress(text.encode()))

    @classmethod
    def load(cls, folder: Path) -> Self:
        text = lzma.decompress((folder / FILE).read_bytes())
        return cls(
            **json.loads(text, object_hook=lambda it: b64decode(it["base64"]) if "base64" in it else it)
        )
