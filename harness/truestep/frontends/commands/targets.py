"""`truestep targets`: what each target offers and lacks, and what it would run on here."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import pytest

from truestep.errors import unknown
from truestep.frontends.commands.outlook import outlook
from truestep.frontends.pytest_glue.options import read_settings
from truestep.runs.planning.registry import Registry
from truestep.runs.planning.selection import COMMON_OPTIONS
from truestep.runs.running.screen import printable
from truestep.target import Option, Target


class Listing:
    """Lists the targets.

    It is a pytest plugin, so that options and the configuration file mean what they do in a run.
    """

    def __init__(self, names: Sequence[str], probes: bool) -> None:
        self._names, self._probes = [name.lower() for name in names], probes

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        settings = read_settings(config)
        registry = Registry(settings.plugins)
        for reason in registry.refused:
            print(printable(f"truestep: {reason}"), file=sys.stderr)
        names = self._names or list(registry.targets)
        for name in names:
            if name not in registry.targets:
                raise unknown("target", name, registry.targets)
        for name in names:
            target = registry.targets[name]
            print(f"{name}: {target.summary}", flush=True)
            for line in outlook(settings, name) if self._probes else ():
                print(textwrap.indent(line, "  "), flush=True)
            print(*_describe(target, registry.features), "", sep="\n")
        print("every target", *map(_option, COMMON_OPTIONS), "", "workloads", sep="\n")
        for workload in registry.workloads.values():
            print(f"  {workload.name:<11} {workload.summary}")
        return 0


def _describe(target: Target, features: Mapping[str, str]) -> Iterator[str]:
    lacking = [f for f in features if not all(config.has(f) for config in target.configs)]
    for config in target.configs:
        level = "" if config.level == "quick" else f" ({config.level} level only)"
        yield f"  {target.name}:{config.name}  {config.summary}{level}"
        lists = {
            "from the stack": config.from_stack,
            "from the plugin": config.from_plugin,
            **config.variants,
        }
        for title, words in lists.items():
            if words:
                text = f"{title}: {', '.join(words)}"
                yield textwrap.fill(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 8)
    yield from map(_option, target.options)
    if lacking:
        yield "  not offered, and what it would unlock:"
    for feature in lacking:
        without = [config.name for config in target.configs if not config.has(feature)]
        where = f" (on {', '.join(without)})" if len(without) < len(target.configs) else ""
        yield f"      {feature:<19} {features[feature]}{where}"


def _option(option: Option) -> str:
    value = "|".join(option.choices) or ("N" if option.count else "VALUE")
    default = f" (default: {option.default})" if option.default else ""
    most = f" (at most {option.most})" if option.count else ""
    return f"  --target-option {option.name}={value}  {option.help}{default}{most}"
