"""The command that runs one case again, from the same folder and with the same settings."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from truestep.frontends.pytest_glue import flags, startup
from truestep.frontends.pytest_glue.options import given_values, is_in_file
from truestep.runs.planning.scope import Case
from truestep.runs.running.run import Run

_OUTPUTS = ("--truestep-json", "--truestep-html")
_NOT_REPEATED = (
    *_OUTPUTS,
    *("--target", "--target-option", "--truestep-case", "--truestep-accept-gap"),
    "--require-operators",
)


def rerun_command(run: Run, item: pytest.Item, case: Case, case_id: str) -> str:
    config = item.config
    taken = flags.others_flags(config._parser)

    def name(flag: str) -> str:
        return flags.full_name(flag) if flag in taken else flag

    words = [*_pytest(config), *_test(run, item, case_id.partition("::")[2])]
    words += [f"{name('--target')}={case.scope.name}"]
    for flag in flags.OPTIONS:
        for value in [] if flag in _NOT_REPEATED else given_values(config, flag):
            words.append(name(flag) if value is True else f"{name(flag)}={value}")
    selection = case.scope.selection
    if run.settings.ranks_rule == "default" and case.scope.ranks == 1:  # more devices would give 2
        words.append(f"{name('--target-ranks')}=1")
    defaults = {option.name: option.default for option in selection.target.options}
    for key, value in selection.options.items():
        if value != defaults.get(key):
            words.append(f"{name('--target-option')}={key}={value}")
    if is_in_file(config, "--truestep-case"):
        words.append(f"--truestep-case={case_id}")
    # One case's results must not replace the whole run's.
    words += [f"{flag}=" for flag in _OUTPUTS if is_in_file(config, flag)]
    return shlex.join([*words, *_settings(config, item.path)])


def _pytest(config: pytest.Config) -> list[str]:
    """The words that start pytest again.

    A bare `pytest` may be another environment's, and does not import from the current folder.
    """
    found = shutil.which("pytest")
    is_same = found and Path(found).parent == Path(sys.executable).parent
    imports_from_here = str(config.invocation_params.dir) in sys.path
    return ["pytest"] if is_same and not imports_from_here else [sys.executable, "-m", "pytest"]


def _test(run: Run, item: pytest.Item, test: str) -> list[str]:
    """The words that name a test to pytest.

    An installed suite goes by its name, so that pytest still finds the project's conftest.
    """
    module = getattr(getattr(item, "module", None), "__name__", "")
    is_plugins = any(item.path in files for files in run.registry.checks.values())
    is_installed = module.startswith("truestep_suites.") or (is_plugins and "." in module)
    if item.config.option.pyargs and is_installed:
        return ["--pyargs", f"{module}::{test}"]
    path = Path(os.path.relpath(item.path, item.config.invocation_params.dir))
    return [f"{item.path if '..' in path.parts else path}::{test}"]


def _settings(config: pytest.Config, test: Path) -> list[str]:
    here, words = config.invocation_params.dir, []
    if file := config.inipath:
        words.append(f"--config-file={file.relative_to(here) if here in file.parents else file}")
    elif not config.option.pyargs and startup.settings_file(here, [str(test)]):
        words += [f"--config-file={os.devnull}", f"--rootdir={config.rootpath}"]
    words += [f"-p{plugin}" for plugin in dict.fromkeys(config.option.plugins)]
    overrides = list(config.option.override_ini or ())
    # The command spells these out, and the file's may be meant for targets that it leaves out.
    if is_in_file(config, "--target-option"):
        overrides += [f"{key}=" for key in flags.our_keys(config._parser, "--target-option")]
    theirs = flags.others_flags(config._parser)
    ours, others = flags.split(config.getini("addopts"), set(flags.OPTIONS) - set(theirs))
    if ours:
        overrides.append(f"addopts={shlex.join(others)}")
    return words + [f"--override-ini={text}" for text in overrides]
