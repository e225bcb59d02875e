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
from truestep.watch.inside.saving import follow_saves
from truestep.watch.inside.settings import follow_settings
from truestep.watch.inside.splits import follow_splits
from truestep.watch.inside.training import follow_training
from truestep.watch.inside.watcher import Watcher


def install() -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    if not (folder / "settings").exists():
        return  # a process that has outlived its run
    watcher = Watcher(folder)
    os.register_at_fork(after_in_child=watcher.after_fork)
    watcher.patches.enter_context(listening(watcher, untraced))
    watcher.patches.enter_context(following_hooks(lambda: watcher.session.follower, untraced))
    follow_modules(watcher)
    follow_training(watcher)
    follow_saves(watcher.around)
    follow_splits(watcher.around)
    follow_settings(watcher.around, lambda: watcher.session)
    for reference in watcher.settings.stacks:
        view = resolve(reference)(lambda optimizer: watcher.session.skip(optimizer))
        view.between_steps = lambda: watcher.session.before_a_pipeline()
        watcher.session.journal.packages.append(view.package)
        watcher.models.waiting_views.append(view)
