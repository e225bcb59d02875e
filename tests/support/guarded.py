"""Simulated results of watched and guarded scripts."""

import math

from nights import case, run, target

LINKS = ("kernels", "backward", "objective", "loss", "combine", "update", "settings", "loop")
COMMAND = "torchrun --nproc-per-node 2 train.py --steps 20000"
WATCH = target("watch", backend="script", description="cuda, 2 ranks", machine=None)


def link(name, outcome="passed", label="", **more):
    more.setdefault("reason", f"what {name} judged")
    return case(f"watch::{name}" + f"[{label}]" * bool(label), outcome, "watch", **more)


def watched(*links, gaps=(), complete=True, **script):
    """The results of one script. The links that are not given are sound."""
    given = {own["id"]: own for own in links}
    cases = {own["id"]: own for own in map(link, LINKS)} | given
    gaps = [{"name": f"watch::{name}", "target": "watch", "reason": why} for name, why in gaps]
    scripts = [{"command": COMMAND, "headline": "SOUND so far", "steps": 3, **script}]
    more = {"gaps": gaps, "complete": complete, "scripts": scripts, "level": None}
    return run(*cases.values(), targets=[WATCH], **more)


def timeline(steps, entries, bad_from=None, **more):
    """Evenly spaced looks. Two links take turns, and `combine` fails from `bad_from` on."""
    looks, places = [], sorted({1 + n * (steps - 1) // (entries - 1) for n in range(entries)})
    for number, step in enumerate(places):
        reason = "start" if number == 0 else "evaluation" if number % 10 == 0 else "turn"
        judged = [name for name in LINKS if name != LINKS[number % 2] or number == 0]
        failed = ["combine"] * (bad_from is not None and step >= bad_from)
        looks.append(
            {"first": step, "last": step, "reasons": [reason], "judged": judged, "failed": failed}
        )
    losses = [[step, 2 + 8 / (1 + 40 * step / steps) + math.sin(step) / 20] for step in places]
    rates = [[step, 3e-4 * min(10 * step / steps, 1.1 - step / steps)] for step in places]
    totals = {"steps": steps, "steps_judged": len(looks), "spent": 0.016}
    return {"job": COMMAND, **totals, "looks": looks, "losses": losses, "rates": rates, **more}


def stale(step, sound_at, **more):
    """The link `combine`, failing from some step after `sound_at`."""
    found = {"stage": "combine", "step": step, "sound_at": sound_at, "rank": 1}
    found |= {"detail": "has an earlier step's gradient in it", "hint": "it is never cleared"}
    found |= {"line": "train.py:88", "device": "cuda:1, rank 1 on node7", **more}
    findings = [{**found, "tensor": f"blocks.{n}.weight"} for n in range(3)]
    reason = f"combine fails at step {step}\n  at {found['line']}"
    return link("combine", "failed", reason=reason, findings=findings, rerun="truestep guard")
