"""The `truestep` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import pytest

import truestep
from truestep.errors import SetupError
from truestep.frontends.commands import guard, operators, watch
from truestep.frontends.commands.judge import judge_again
from truestep.frontends.commands.nightly_options import add_commands
from truestep.frontends.commands.selftest import Command
from truestep.frontends.commands.targets import Listing
from truestep.frontends.commands.trials import chosen_faults
from truestep.frontends.pytest_glue.flags import OPTIONS
from truestep.frontends.pytest_glue.startup import in_project
from truestep.frontends.scaffold import write_plugin
from truestep.results.report.compare import Comparison
from truestep.results.storage.bundle import pack
from truestep.results.storage.results import read_results
from truestep.runs.planning.registry import Registry
from truestep.runs.running.screen import Screen, printable

# truestep is imported by now, and its own modules need no rewriting of asserts.
_QUIET = "-Wignore:Module already imported:pytest.PytestAssertRewriteWarning"
_FOR_PYTEST = {"--plan": "--truestep-plan", "--pytest-help": "--help"}
_RUN_EPILOG = """\
pytest's own options work too, and `truestep run --pytest-help` lists them all:
  -k WORDS    run only the cases whose id has these words
  -n auto     run cases in parallel
  -v          show every case, every failure and a longer summary
  --lf        run only the cases that failed last time

example: truestep run --target cpu:eager --workload model.py:classifier
status:  0 green, 1 a case failed or something was not judged, 4 bad options"""


class _ForPytest(argparse.Action):
    def __call__(self, _: Any, parsed: argparse.Namespace, value: Any, flag: Any = None) -> None:
        parsed.for_pytest = [*getattr(parsed, "for_pytest", ()), f"{flag}={value}"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """With pytest's status for bad options: argparse's own, 2, means a slowdown."""
        self.print_usage(sys.stderr)
        self.exit(pytest.ExitCode.USAGE_ERROR, f"{self.prog}: {printable(message)}\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # an ASCII locale has no "×"
    if arguments[:1] == ["run"]:
        return _run(arguments[1:])
    if arguments[:1] == ["watch"]:
        return watch.main(arguments[1:])
    if arguments[:1] == ["guard"]:
        return guard.main(arguments[1:])
    parser = _Parser(prog="truestep", description="Judge a training stack.")
    parser.add_argument("--version", action="version", version=truestep.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "run", help="run the installed suites; takes pytest's options, and --plan to run nothing"
    )
    commands.add_parser("watch", help="run your own training command, and judge its first steps")
    commands.add_parser(
        "guard", help="run it to its end, and judge it all along for 2%% of its time"
    )
    targets = commands.add_parser(
        "targets", help="what each target finds here, and what it would judge"
    )
    targets.add_argument("names", nargs="*", metavar="TARGET")
    targets.add_argument("--no-probe", action="store_true", help="start no worker")
    for flag in ("plugin", "workdir"):
        targets.add_argument(f"--truestep-{flag}", action=_ForPytest)
    for flag in ("python", "launcher", "option", "ranks", "nodes"):
        targets.add_argument(f"--target-{flag}", action=_ForPytest)
    targets.set_defaults(carry_out=_targets)
    selftest = commands.add_parser(
        "selftest",
        help="plant faults in a target and see which check catches each; takes the options of run",
        allow_abbrev=False,
    )
    selftest.add_argument("--fault", action="append", default=[], help="plant only this one")
    selftest.set_defaults(carry_out=_selftest)
    new_plugin = commands.add_parser("new-plugin", help="write a package for a new target")
    new_plugin.add_argument("name", metavar="NAME")
    new_plugin.set_defaults(carry_out=_new_plugin)
    compare = commands.add_parser("compare", help="what an upgrade broke, fixed or dropped")
    compare.add_argument("old", type=Path, metavar="OLD.json")
    compare.add_argument("new", type=Path, metavar="NEW.json")
    compare.add_argument("--all", action="store_true", help="list every case that changed")
    compare.set_defaults(carry_out=_compare)
    operators.add_command(commands)
    judge = commands.add_parser("judge", help="judge a failure's bundle again, without the device")
    judge.add_argument("bundle", type=Path, metavar="BUNDLE")
    judge.add_argument("--workload", help="your copy of its model, unless that is built in")
    judge.add_argument(
        "--optimizer", default="", help="your copy of its optimizer, as MODULE:CLASS"
    )
    judge.add_argument("--python", default=sys.executable, help="an interpreter with torch")
    judge.set_defaults(
        carry_out=lambda p: judge_again(p.bundle, p.workload, p.python, print, p.optimizer)
    )
    packer = commands.add_parser("pack", help="add a large failure's tensors to its bundle")
    packer.add_argument("bundle", type=Path, metavar="BUNDLE")
    packer.set_defaults(carry_out=_pack)
    add_commands(commands)
    parser.set_defaults(carry_out=_with_history)
    parsed, rest = parser.parse_known_args(arguments)
    if rest and parsed.command not in ("nightly", "selftest"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    parsed.for_pytest = getattr(parsed, "for_pytest", rest)
    try:
        # Where pytest writes, our plugin guards the terminal and lets pytest's colours through.
        is_pytests = parsed.command == "selftest" or _is_only_a_plan(parsed)
        with contextlib.redirect_stdout(sys.stdout if is_pytests else Screen(sys.stdout)):
            status: int = parsed.carry_out(parsed)
    except SetupError as error:
        print(printable(f"truestep: {error}"), file=sys.stderr)
        return int(pytest.ExitCode.USAGE_ERROR)
    return status


def _run(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        _run_help().print_help()
        return 0
    words = in_project([_FOR_PYTEST.get(word, word) for word in arguments])
    return int(pytest.main(["--pyargs", "truestep_suites", _QUIET, *words]))


def _run_help() -> argparse.ArgumentParser:
    """It parses nothing, since pytest does. pytest's own help is hundreds of lines long."""
    parser = argparse.ArgumentParser(
        prog="truestep run",
        usage="%(prog)s [options]",
        description="Train on each target, and compare its steps with the CPU's.",
        epilog=_RUN_EPILOG,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 32),
        add_help=False,
    )
    stack, run = parser.add_argument_group("the stack"), parser.add_argument_group("the run")
    for flag, (metavar, _, text) in OPTIONS.items():
        group = stack if flag.startswith(("--target", "--require")) else run
        aliases = [alias for alias, meant in _FOR_PYTEST.items() if meant == flag]
        if metavar:
            group.add_argument(flag, metavar=metavar, help=text)
        else:
            group.add_argument(*aliases, flag, action="store_true", help=text)
    return parser


def _is_only_a_plan(parsed: argparse.Namespace) -> bool:
    return bool({"--plan", "--truestep-plan", "--collect-only", "--co"} & set(parsed.for_pytest))


def _with_history(parsed: argparse.Namespace) -> int:
    if _is_only_a_plan(parsed):
        return _run(parsed.for_pytest)  # nothing runs, so there is no night to record
    # Imported here, since it needs numpy, and `truestep run` is pytest's process.
    from truestep.frontends.commands import nightly as commands

    carry_out = {"nightly": commands.nightly, "report": commands.report, "accept": commands.accept}
    return int(carry_out[parsed.command](parsed))


def _compare(parsed: argparse.Namespace) -> int:
    comparison = Comparison(read_results(parsed.old), read_results(parsed.new))
    print(*comparison.lines(parsed.all), sep="\n")
    return int(comparison.is_regression)


def _pack(parsed: argparse.Namespace) -> int:
    print(f"{parsed.bundle} holds its tensors, in {pack(parsed.bundle) / (1 << 20):.1f} MiB")
    return 0


def _targets(parsed: argparse.Namespace) -> int:
    listing = Listing(parsed.names, probes=not parsed.no_probe)
    return int(
        pytest.main([_QUIET, "--capture=no", *in_project(parsed.for_pytest)], plugins=[listing])
    )


def _selftest(parsed: argparse.Namespace) -> int:
    command = Command(chosen_faults(parsed.fault))
    words = ["--pyargs", "truestep_suites", _QUIET, "-qq", "--truestep-soak=1m"]
    words += [*in_project(parsed.for_pytest), "-n0"]
    status = pytest.main(words, plugins=[command])
    return int(status) or command.status or 0


def _new_plugin(parsed: argparse.Namespace) -> int:
    name, folder = write_plugin(parsed.name, Path(), Registry().targets)
    print(
        f"Wrote {folder}/. It passes the suites as it is, on the CPU:",
        f"  pip install --editable ./{folder}",
        f"  truestep run --target {name}",
        f"Then put your stack in {folder}/truestep_{name}/trainer.py.",
        sep="\n",
    )
    return 0
