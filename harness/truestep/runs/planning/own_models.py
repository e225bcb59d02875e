"""From `--workload file.py:function`, `module:function` or `hf:NAME` to a workload."""

from __future__ import annotations

import importlib.util
import json
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truestep.errors import SetupError, unknown
from truestep.target import WorkloadInfo

_SHRUNK = ":shrunk"
_FORMS = "FILE.py:FUNCTION, MODULE:FUNCTION, hf:NAME_OR_FOLDER or hf:NAME_OR_FOLDER:shrunk"


@dataclass(frozen=True)
class OwnModel:
    """What can be known of a user's model without running anything."""

    title: str
    name: str
    folder: Path
    """Where the user's relative paths start."""

    def unsurveyed(self, copies: Path) -> WorkloadInfo:
        if self.title.lower().startswith("hf:"):
            name, shrink = _hub_name(self.title)
            local = self.folder / Path(name).expanduser()
            arguments = {"name": str(local) if local.is_dir() else name, "shrink": shrink}
            factory, requires = "pretrained:Pretrained", ["transformers"]
        else:
            arguments = {"source": self._source(copies)}
            factory, requires = "own:FromFunction", []
        return WorkloadInfo(
            self.name,
            self.title,
            f"truestep.workloads.{factory}",
            tuple(requires),
            arguments=json.dumps(arguments),
        )

    def _source(self, copies: Path) -> dict[str, Any]:
        module, _, function = self.title.rpartition(":")
        roots = [copies]
        if module.lower().endswith(".py"):
            file = self.folder / Path(module).expanduser()
            if not file.is_file():
                raise SetupError(f"the workload's file {file} does not exist; correct --workload")
            module, roots = file.name, [file.parent, copies]
            _copy_sources([*file.parent.glob("*.py"), file], file.parent, copies)
        elif top := _find_package(module.partition(".")[0], self.folder):
            # Never the folder of an installed package, which is pytest's whole environment.
            roots = [self.folder, copies] if top.parent == self.folder else roots
            _copy_sources(top.rglob("*.py") if top.is_dir() else [top], top.parent, copies)
        return {
            "title": self.title,
            "module": module,
            "function": function,
            "roots": [str(root) for root in roots],
            "folder": str(self.folder),
        }


def as_stored(today: WorkloadInfo, stored: WorkloadInfo) -> WorkloadInfo:
    """Today's workload, with the sizes that it had when a trace of it was stored.

    The first release shrank an `hf:` model by fewer rules, and noted no `fit`. Nothing that names
    code or a path is taken from `stored`, which may be a stranger's.
    """
    now, then = json.loads(today.arguments), json.loads(stored.arguments)
    if "fit" not in now or not isinstance(then, dict) or "fit" in then:
        return today
    found = {name: then[name] for name in ("layout", "smooth") if name in then}
    arguments = {**now, **found, "fit": {"sizes": "first", "media": None}}
    return replace(today, arguments=json.dumps(arguments), traits=stored.traits)


def _hub_name(title: str) -> tuple[str, bool]:
    shrink = title.lower().endswith(_SHRUNK)
    return title[3 : -len(_SHRUNK) if shrink else None].strip(), shrink


def _find_package(name: str, folder: Path) -> Path | None:
    for path in (folder / name, folder / f"{name}.py"):
        if path.exists():
            return path
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def _copy_sources(files: Iterable[Path], root: Path, copies: Path) -> None:
    for file in filter(Path.is_file, files):
        (copy := copies / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


class Catalog(dict[str, WorkloadInfo]):
    """The workloads by name. A user's own is surveyed when it is first looked up."""

    def __init__(
        self,
        known: dict[str, WorkloadInfo],
        folder: Path,
        survey: Callable[[OwnModel], WorkloadInfo],
    ) -> None:
        super().__init__(known)
        self.own: dict[str, OwnModel] = {}
        self._folder, self._survey = folder, survey

    def name_for(self, text: str, folder: Path | None = None) -> str:
        """The name that `text` has in specs and case ids."""
        text = text.strip()
        if ":" not in text:
            if text.lower() in self or text.lower() in self.own:
                return text.lower()
            if re.search(r"[./]", text):
                raise SetupError(f"--workload {text} is not complete; write {_FORMS}")
            raise unknown("workload", text, self)
        for model in self.own.values():
            if model.title == text:
                return model.name
        if text.lower().startswith("hf:"):
            hub_name, shrink = _hub_name(text)
            base = f"hf_{Path(hub_name).resolve().name}{'_shrunk' if shrink else ''}"
            is_valid = bool(hub_name)
        else:
            module, _, base = text.rpartition(":")
            is_module = all(part.isidentifier() for part in module.split("."))
            is_valid = base.isidentifier() and (is_module or module.lower().endswith(".py"))
        if not is_valid:
            raise SetupError(f"--workload {text} cannot be read; write {_FORMS}")
        name = re.sub(r"[^a-z0-9]+", "_", base.lower())
        while name in self or name in self.own:
            name = f"own_{name}"
        self.own[name] = OwnModel(text, name, folder or self._folder)
        return name

    def __missing__(self, text: str) -> WorkloadInfo:
        name = self.name_for(text)
        if name not in self:
            self[name] = self._survey(self.own[name])
        return self[name]
