"""Random changes to the files in each folder here, with all that Python then sees printed."""

import glob
import os
import random
import shutil
from pathlib import Path

GAMES, MOVES = 25, 40
NAMES = ("a", "b", "c1", "out")


def any_path(chance):
    return os.path.join(*chance.choices(NAMES, k=chance.choice((1, 1, 2, 2, 3))))


def fill(root):
    for game in range(GAMES):
        chance, folder = random.Random(-game), root / f"game{game}"
        (folder / "out").mkdir(parents=True)
        for _ in range(12):
            path, kind = folder / any_path(chance), chance.random()
            try:
                if kind < 0.4:
                    path.mkdir()
                elif kind < 0.5:
                    path.symlink_to(chance.choice(NAMES))
                else:
                    path.write_text(f"real {kind}")
            except OSError:
                pass


def write(path, mode, text):
    with open(path, mode) as file:
        return file.write(text)


def through_a_descriptor(path, other):
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        names = sorted(os.listdir(folder))
        os.unlink(os.path.basename(other), dir_fd=folder)
        return names
    finally:
        os.close(folder)


def from_within(path, other):
    home = os.getcwd()
    os.chdir(path)
    try:
        write(os.path.basename(other), "a", "within")
        return os.path.relpath(os.getcwd(), home), sorted(os.listdir()), sorted(os.listdir(".."))
    finally:
        os.chdir(home)


def linked(path, _):
    os.link(os.path.realpath(path), "second")
    try:
        return Path("second").read_text()
    finally:
        os.remove("second")


MOVES_BY_NAME = {
    **{mode: lambda a, b, mode=mode: write(a, mode, b) for mode in ("w", "a", "x", "r+")},
    "remove": lambda a, _: os.remove(a),
    "rmdir": lambda a, _: os.rmdir(a),
    "rmtree": lambda a, _: shutil.rmtree(a),
    "mkdir": lambda a, _: os.mkdir(a),
    "makedirs": lambda a, _: os.makedirs(a, exist_ok=True),
    "rename": os.rename,
    "replace": lambda a, b: Path(a).replace(b) and None,
    "copy": shutil.copy2,
    "symlink": lambda a, b: os.symlink(os.path.basename(b), a),
    "truncate": lambda a, _: os.truncate(a, 3),
    "touch": lambda a, _: Path(a).touch(),
    "chmod": lambda a, _: os.chmod(a, 0o750),
    "glob": lambda *_: (sorted(glob.glob("*/*")), sorted(map(str, Path().glob("*")))),
    "descriptor": through_a_descriptor,
    "within": from_within,
    "link": linked,
}


def content(path):
    if os.path.islink(path):
        return f"-> {os.readlink(path)}"
    if os.path.isdir(path):
        return {entry.name: content(entry.path) for entry in sorted(os.scandir(path), key=str_of)}
    return Path(path).read_text()


def str_of(entry):
    return entry.name


def play(game):
    chance = random.Random(game)
    for _ in range(MOVES):
        name, paths = chance.choice(list(MOVES_BY_NAME)), (any_path(chance), any_path(chance))
        try:
            result = MOVES_BY_NAME[name](*paths)
        except OSError:
            result = "fails"
        print(game, name, paths, result, content("."))


if __name__ == "__main__":
    for number in range(GAMES):
        os.chdir(f"game{number}")
        play(number)
        os.chdir("..")
