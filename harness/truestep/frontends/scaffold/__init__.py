"""`truestep new-plugin`: a small package that passes the suites as it is written."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from truestep.errors import SetupError

_PLACES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "workflow.yml": ".github/workflows/truestep.yml",
    "init.py": "truestep_@name@/__init__.py",
    "plugin.py": "truestep_@name@/plugin.py",
    "trainer.py": "truestep_@name@/trainer.py",
    "known_failures.toml": "truestep_@name@/known_failures.toml",
    "test.py": "tests/test_@name@.py",
}


def write_plugin(wanted: str, parent: Path, taken: Iterable[str]) -> tuple[str, Path]:
    """Write a new plugin's package, and return the target's name and the new folder."""
    name = re.sub(r"^truestep_", "", wanted.strip().lower().replace("-", "_"))
    if not re.fullmatch(r"[a-z][a-z0-9_]*(?<!_)", name):
        raise SetupError(f"{wanted!r} cannot name a target; use letters, digits and _")
    if name in (*taken, "suites", "torch"):
        raise SetupError(f"the name {name!r} is taken; choose another")
    words = {
        "@name@": name,
        "@Name@": name.title().replace("_", ""),
        "@project@": f"truestep-{name.replace('_', '-')}",
    }

    def filled(text: str) -> str:
        return re.sub("|".join(words), lambda match: words[match[0]], text)

    folder = parent / words["@project@"]
    try:
        folder.mkdir()
        for template, place in _PLACES.items():
            text = (Path(__file__).parent / "files" / f"{template}.in").read_text(encoding="utf-8")
            (file := folder / filled(place)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(filled(text), encoding="utf-8")
    except FileExistsError:
        raise SetupError(f"{folder} exists already; move it, or choose another name") from None
    except OSError as error:
        raise SetupError(f"{folder} cannot be written: {error.strerror}") from None
    return name, folder
