"""A bell ends a wait at once, and a wait that nobody can ring for still ends."""

import time
import uuid

from truestep.protocol.bell import Bell, ring


def test_a_ring_is_heard_once_even_if_it_came_before_the_wait():
    bell = Bell(name := uuid.uuid4().hex)
    assert ring(name)
    assert [bell.wait(time.monotonic(), True) for _ in range(2)] == [True, False]


def test_a_bell_that_is_not_there_is_out_of_reach():
    Bell(name := uuid.uuid4().hex)  # which goes at once
    assert not ring(name)


def test_ringing_for_a_busy_process_never_blocks():
    bell = Bell(name := uuid.uuid4().hex)
    assert all(ring(name) for _ in range(2000))
    assert bell.wait(time.monotonic(), True)


def test_a_bell_that_the_system_refuses_polls():
    bell = Bell(name := "too long for an address" * 10)
    assert not ring(name)
    assert not bell.wait(time.monotonic(), True)
