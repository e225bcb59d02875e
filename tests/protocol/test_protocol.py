"""The codec, and the tables that tie requests and checks to their code."""

import dataclasses
import json
import typing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep import Finding, RunSpec, Verdict
from truestep.codec import decode, encode
from truestep.engine.checks.catalog import CHECKS
from truestep.imports import resolve
from truestep.protocol import requests
from truestep.protocol.checks import CHECK_IDS
from truestep.protocol.messages import JobRequest, Request
from truestep.worker.serve import HANDLERS

REQUESTS = [
    kind
    for kind in vars(requests).values()
    if dataclasses.is_dataclass(kind) and issubclass(kind, Request)
]


def through_json(record):
    return decode(type(record), json.loads(json.dumps(encode(record))))


@pytest.mark.parametrize("kind", REQUESTS)
def test_each_request_has_a_handler_of_its_own_types(kind):
    hints = typing.get_type_hints(resolve(HANDLERS[kind]))
    assert (hints["request"], hints["return"]) == (kind, kind.reply_type())
    assert ("job" in hints) == issubclass(kind, JobRequest)


def test_every_check_id_has_a_comparison():
    assert CHECKS.keys() == CHECK_IDS


@settings(derandomize=True, max_examples=30, database=None, deadline=None)
@given(st.text(), st.integers(), st.none() | st.floats(allow_nan=False), st.lists(st.integers()))
def test_records_come_back_equal(text, number, error, numbers):
    plan = requests.Plan(save=tuple(numbers), resume=requests.Resume(Path("a"), number, text))
    verdict = Verdict([Finding("load", number, text, error)], curves={text: [(number, 0.5)]})
    for record in (requests.Record(plan, Path("/b")), verdict, RunSpec().with_variant("x", text)):
        assert through_json(record) == record


@pytest.mark.parametrize(
    ("data", "says"),
    [
        ([7], "Record is \\[7\\], which is no Record"),
        ({"plan": {}}, "Record: .*folder"),
        ({"plan": {"save": [1, "2"]}, "folder": "f"}, r"Record.plan.save\[\] is '2'"),
        ({"plan": {"steps": None}, "folder": "f"}, "Record.plan.steps is None"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_place(data, says):
    with pytest.raises(ValueError, match=says):
        decode(requests.Record, data)
