"""The harness stays small enough to see, and its records stay typed."""

import collections
import re

from driving import ROOT

MODULES = sorted((ROOT / "harness").rglob("*.py"))
LOOSE = r"(?:[dD]ict|Mapping)\[str, Any\]"


def loose_lines(lines):
    """Those with a dict of anything, by that name or by an alias."""
    found = (re.match(rf"(\w+)(?:: TypeAlias)? = .*{LOOSE}", line) for line in lines)
    names = [rf"\b{alias[1]}\b" for alias in found if alias]
    return [line for line in lines if re.search("|".join([LOOSE, *names]), line)]


def test_no_folder_has_more_than_18_modules():
    counts = collections.Counter(str(module.parent.relative_to(ROOT)) for module in MODULES)
    assert {folder: count for folder, count in counts.items() if count > 18} == {}


def repeated_classes(texts):
    names = (name for text in texts for name in re.findall(r"^class (\w+)", text, re.MULTILINE))
    return {name for name, count in collections.Counter(names).items() if count > 1}


def test_no_two_classes_share_a_name():
    """Each model may have its `Block`, as its source does."""
    assert repeated_classes(["class A:\nclass B(A):", "class A(int):"]) == {"A"}
    assert repeated_classes(module.read_text() for module in MODULES) <= {"Block"}


def test_at_most_40_lines_have_a_dict_of_anything():
    planted = ["Json = Dict[str, Any]", "a: Json", "b: Mapping[str, Any]", "c: dict[str, int]"]
    assert loose_lines(planted) == planted[:3]
    lines = [line for module in MODULES for line in module.read_text().splitlines()]
    assert len(loose_lines(lines)) <= 40, "\n".join(loose_lines(lines))
