"""Finding the project's settings and conftests, whatever paths the options name.

pytest finds both from the words that look like paths, before it knows which are options' values.
"""

from __future__ import annotations

import difflib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import pytest
from _pytest.config.findpaths import get_common_ancestor, get_dirs_from_args, locate_config

from truestep.errors import SetupError
from truestep.frontends.pytest_glue import flags, options

_KEYS = {flags.key(name) for flag in flags.OPTIONS for name in (flag, flags.full_name(flag))}


def settings_file(here: Path, paths: Sequence[str]) -> Path | None:
    """The settings file that pytest takes when it is started in `here` on these paths."""
    folders = get_dirs_from_args(paths)
    ancestor = get_common_ancestor(here, folders)
    return locate_config(here, [ancestor])[1] or locate_config(here, folders)[1]


def in_project(words: Sequence[str]) -> list[str]:
    """The words of one of truestep's commands, as pytest must get them."""
    ours, others = flags.split(words)
    everything = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *others]
    if any(word.startswith(("-c", "--config-file")) for word in everything):
        return [*ours, *others]
    is_value = [word.startswith("--") and "=" not in word for word in ["", *others]]
    paths = [word for word, follows_flag in zip(others, is_value) if not follows_flag]
    try:
        file = settings_file(Path.cwd(), paths) or settings_file(Path.cwd(), [])
    except (pytest.UsageError, pytest.fail.Exception, ValueError):
        file = None  # pytest will say what is wrong with it
    return [*([f"--config-file={file}"] if file else []), *ours, *others]


def look_again(config: pytest.Config, words: Sequence[str], parser: pytest.Parser) -> None:
    """Find the conftests again without our options' values, and check the settings file.

    This comes once the conftests have had their pick of the flags, and the rest are known to be
    ours.
    """
    ours, others = flags.split(words, [*flags.free_flags(parser), *_full_names()])
    if not ours and "truestep_suites" not in words:
        return
    known = config.known_args_namespace
    paths = parser.parse_known_args(others).file_or_dir
    if paths != known.file_or_dir:
        known.file_or_dir = paths
        config.pytest_load_initial_conftests(config)
    if known.inifilename or known.rootdir:
        return
    right = settings_file(config.invocation_params.dir, paths)
    if right != config.inipath and any(map(_has_settings, (right, config.inipath))):
        raise pytest.UsageError(
            f"pytest took an option's value for a path to test, and so read "
            f"{config.inipath or 'no settings'} in place of {right or 'none'}; "
            "join each option to its value with =, as in --target-python=PATH"
        )


def _full_names() -> list[str]:
    return [flag for flag in flags.OPTIONS if flag not in flags.SHORT]


def _has_settings(file: Path | None) -> bool:
    """Whether a settings file says anything that changes what truestep runs."""
    keys = locate_config(file.parent, [file.parent])[2] if file else {}
    return bool(keys.keys() & {"addopts", *_KEYS})


def refuse_misspelt_keys(config: pytest.Config) -> None:
    """Refuse settings keys that are nearly ours.

    pytest only warns of them, and another target or level would run and pass.
    """
    for key in sorted(config._get_unknown_ini_keys()):
        plain = key.lower().lstrip("-").replace("-", "_")
        if close := difflib.get_close_matches(plain[:100], _KEYS, n=1, cutoff=0.9):
            raise SetupError(f"{config.inipath} has the unknown key {key!r}; write {close[0]!r}")


def clashes(config: pytest.Config) -> list[str]:
    """Remarks on typed flags that went to someone else. An unnamed target would pass as `cpu`."""
    typed = {str(word).partition("=")[0] for word in config.invocation_params.args}
    remarks = []
    for flag in flags.others_flags(config._parser):
        if flag in typed and not (
            options.given_values(config, flag) or options.is_in_file(config, flag)
        ):
            remarks.append(
                f"{flag} is an option of this project or of another plugin, so truestep did not "
                f"get it; truestep's own is {flags.full_name(flag)}"
            )
            if flag == "--target":
                raise SetupError(f"{remarks[-1]}, which must then be given too")
    return remarks
