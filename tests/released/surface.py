"""What programs and commands can rely on, as data. Run as a script, it prints that as JSON."""

import argparse
import ast
import contextlib
import dataclasses
import inspect
import io
import json
import re
import runpy
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import pytest

import truestep
from truestep import hookspecs, testing

# Users get these from fixtures and choosers, and cannot build them from public parts.
NOT_CONSTRUCTED = ("Device", "Scope", "Stopwatch")
OURS = r"(?:target|truestep|workload|known.failures|require.hardware)[\w-]*"
# No released user page shows these names, so they were deleted.
RETIRED = (
    "truestep.RunSpec.from_json",
    "truestep.RunSpec.to_json",
    "truestep.Verdict.from_json",
    "truestep.Verdict.to_json",
    "truestep.WorkloadInfo.from_json",
    "truestep.testing.Device.failed_check",
    "truestep.testing.Device.first_difference",
    "truestep.testing.Device.request",
)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def _shown(value):
    return value.__qualname__ if callable(value) else repr(value)


def parameters(function, made_by_factory=()):
    """Each as its name, its kind and its default, which is None where it is required."""
    defaults = dict(made_by_factory)
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _shown(defaults.get(n, p.default))]
        for n, p in inspect.signature(function).parameters.items()
    ]


def _members(cls):
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_public = not name.startswith("_") or name == "__getitem__"
        if is_public and owner.__module__ != "builtins":
            yield name, getattr(cls, name)


def _class(path, cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    made = [(f.name, f.default_factory()) for f in fields if callable(f.default_factory)]
    own = {
        "has": [base.__name__ for base in cls.__mro__[1:] if base.__module__ == "builtins"],
        "abstract": sorted(getattr(cls, "__abstractmethods__", ())),
    }
    own["has"] += ["dataclass"] * bool(fields) + ["hash"] * bool(cls.__hash__)
    if inspect.isfunction(cls.__init__) and cls.__name__ not in NOT_CONSTRUCTED:
        own["parameters"] = parameters(cls, made)
    yield path, own
    yield from ((f"{path}.{field.name}", {}) for field in fields)
    for name, member in _members(cls):
        is_method = inspect.isroutine(member) and not inspect.ismethoddescriptor(member)
        if name not in {field.name for field in fields}:
            yield f"{path}.{name}", {"parameters": parameters(member)} if is_method else {}


def names():
    found = {}
    for module in (truestep, testing):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                found.update(_class(path, value))
            elif inspect.isfunction(value):
                found[path] = {"parameters": parameters(value)}
            else:
                found[path] = {"has": sorted(value)} if isinstance(value, dict) else {}
    for name, hook in vars(hookspecs).items():
        if name.startswith("truestep_"):
            # A hook's implementation takes the arguments that it wants, by name.
            takes = list(inspect.signature(hook).parameters)
            found[f"hook {name}"] = {"has": takes, "is": hook.truestep_spec["firstresult"]}
    return found


def device_attributes():
    """Only an instance has these, so a check in `project/` looks for them."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(testing.Device.__init__)))
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    stored = {node.attr for node in nodes if isinstance(node.ctx, ast.Store)}
    return sorted(name for name in stored if not name.startswith("_"))


class _ParserKeeper:
    def pytest_addoption(self, parser):
        self.parser = parser


def _pytest_prints(option, *plugins):
    with tempfile.TemporaryDirectory() as empty, contextlib.redirect_stdout(io.StringIO()) as text:
        pytest.main([empty, option, "-p", "no:cacheprovider"], plugins=list(plugins))
    return text.getvalue()


def _takes(parser, flag):
    values = vars(parser.parse_known_args([flag, "a", flag, "b"]))
    if values.pop("file_or_dir"):
        return "switch"
    return "repeatable" if ["a", "b"] in values.values() else "value"


def pytest_interface():
    keeper = _ParserKeeper()
    usage = _pytest_prints("--help", keeper)
    flags = re.findall(rf"^  (--{OURS})", usage, re.MULTILINE)
    keys = re.findall(rf"^  ({OURS}) \((\w+)\):", usage, re.MULTILINE)
    sections = _pytest_prints("--fixtures").split("fixtures defined from ")
    ours = [section for section in sections if section.startswith("truestep")]
    fixtures = re.findall(r"^(\w+) .*-- ", "".join(ours), re.MULTILINE)
    markers = re.findall(rf"^@pytest.mark.({OURS})", _pytest_prints("--markers"), re.MULTILINE)
    return {
        **{f"pytest {flag}": {"is": _takes(keeper.parser, flag)} for flag in flags},
        **{f"ini {key}": {"is": kind} for key, kind in keys},
        **{f"fixture {name}": {} for name in fixtures},
        **{f"marker {name}": {} for name in markers},
    }


def _command(path, parser):
    places = [a for a in parser._actions if not a.option_strings and a.nargs != argparse.PARSER]
    required = [a.option_strings[0] for a in parser._actions if a.option_strings and a.required]
    yield (
        path,
        {"abstract": required + [f"argument {n}" for n, a in enumerate(places) if a.nargs is None]},
    )
    for number, action in enumerate(places):
        yield f"{path} argument {number}", {"has": ["many"] * (action.nargs in ("*", "+"))}
    for action in parser._actions:
        for flag in action.option_strings:
            yield f"{path} {flag}", {"is": "switch" if action.nargs == 0 else "value"}
        if action.nargs == argparse.PARSER:
            for name, command in action.choices.items():
                yield from _command(f"{path} {name}", command)


def _parser_of(*words):
    spy = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    arguments = mock.patch.object(sys, "argv", ["truestep", *words, "--help"])
    with spy as parse, arguments, contextlib.suppress(SystemExit):
        runpy.run_module("truestep", run_name="__main__")
    return parse.call_args.args[0]


def commands():
    """From the parsers themselves, since the help leaves some options out."""
    found = dict(_command("truestep", _parser_of()))
    if "truestep watch" in found:  # it has a parser of its own
        found.update(_command("truestep watch", _parser_of("watch")))
    return found


def _call_breaks(old, new):
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [other for _, other, _ in new]:
                yield f"no longer takes *{name}"
            continue
        if kind == "POSITIONAL_ONLY" and place < len(new):
            name = new[place][0]
        if name not in now:
            yield f"lost the parameter {name}"
            continue
        new_place, new_kind, new_default = now[name]
        if kind in POSITIONAL and (new_place != place or new_kind not in POSITIONAL):
            yield f"moved the parameter {name}"
        elif new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"no longer takes {name} by name"
        if default is not None and not _same_default(default, new_default):
            yield f"changed the default of {name} from {default} to {new_default or 'none'}"
    before = {
        new[n][0] if k == "POSITIONAL_ONLY" and new[n:] else p for n, (p, k, _) in enumerate(old)
    }
    for name, kind, default in new:
        if name not in before and default is None and not kind.startswith("VAR_"):
            yield f"newly requires {name}"


def _same_default(old, new):
    """A record that is a default, or that is in one, may gain fields."""
    if old == new or new is None:
        return old == new
    try:
        trees = [ast.parse(text, mode="eval").body for text in (old, new)]
    except SyntaxError:
        return False
    for was, now in zip(*map(_records, trees)):
        del now.keywords[len(was.keywords) :]
    return ast.dump(trees[0]) == ast.dump(trees[1])


def _records(tree):
    return (node for node in getattr(tree, "elts", [tree]) if isinstance(node, ast.Call))


def breaks(released, today):
    """Each way in which `today` would fail a caller of `released`. Additions are none."""
    found = []
    for path, old in released.items():
        if (new := today.get(path)) is None:
            found += [] if path in RETIRED else [f"{path} is gone"]
            continue
        lost = [word for word in old.get("has", ()) if word not in new.get("has", ())]
        asked = [word for word in new.get("abstract", ()) if word not in old.get("abstract", ())]
        said = [f"lost {word}" for word in lost] + [f"newly requires {word}" for word in asked]
        if old.get("is") != new.get("is"):
            said.append(f"was {old.get('is')} and is {new.get('is')}")
        if ("parameters" in old) != ("parameters" in new):
            said.append("is no longer called as it was")
        elif "parameters" in old:
            said += _call_breaks(old["parameters"], new["parameters"])
        found += [f"{path} {text}" for text in said]
    return found


def _lines(table):
    return ",\n".join(f"  {json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))


def documented(table, checkout):
    """The entries of `table` whose own name is a word of a user page."""
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    text = " ".join(page.read_text("utf-8") for page in pages if page.name != "architecture.md")
    words = {*re.findall(r"\w+", text), "__getitem__"}
    return {
        path: entry
        for path, entry in table.items()
        # What a module exports is documented by `__all__`.
        if re.split(r"[. ]", path)[-1] in words or re.fullmatch(r"truestep(\.testing)?\.\w+", path)
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="any of flags, names and device")
    parser.add_argument("--documented-in", type=Path, metavar="CHECKOUT")
    parsed = parser.parse_args()
    parts = {"flags": lambda: {**pytest_interface(), **commands()}, "names": names}
    if parsed.documented_in:
        parts["names"] = lambda: documented(names(), parsed.documented_in)
    else:
        parts["device"] = lambda: dict.fromkeys(device_attributes(), True)
    shown = (f' "{part}": {{\n{_lines(parts[part]())}\n }}' for part in parsed.parts or parts)
    print("{", ",\n".join(shown), "}", sep="\n")
