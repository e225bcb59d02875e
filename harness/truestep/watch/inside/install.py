"""Putting the recorder at the places in torch through which every training script goes."""

from __future__ import annotations

import os
from pathlib import Path

from truestep.capture.pieces.patches import following_hooks
from truestep.capture.tape.own_backward import listening
from truestep.imports import resolve
from truestep.protocol.watched import FOLDER_VARIABLE
from truestep.watch.inside.compiled import untraced
from truestep.watch.inside.modules import follow_modules
from truestep.watch.inside.patcher import Patcher
from truestep.watch.inside.saving import follow_saves
from truestep.watch.inside.settings import follow_settings
from truestep.watch.inside.splits import follow_splits
from truestep.watch.inside.training import follow_training


def install() -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    if not (folder / "settings").exists():
        return  # a process that has outlived its run
    patcher = Patcher(folder)
    os.register_at_fork(after_in_child=patcher.after_fork)
    patcher.patches.enter_context(listening(patcher, untraced))
    patcher.patches.enter_context(following_hooks(lambda: patcher.session.follower, untraced))
    follow_modules(patcher)
    follow_training(patcher)
    follow_saves(patcher.around)
    follow_splits(patcher.around)
    follow_settings(patcher.around, lambda: patcher.session)
    for reference in patcher.settings.stacks:
        view = resolve(reference)(lambda optimizer: patcher.session.skip(optimizer))
        view.between_steps = lambda: patcher.session.before_a_pipeline()
        patcher.session.journal.packages.append(view.package)
        patcher.models.waiting_views.append(view)
