"""Attaches its devices for as long as its process lives, and raises if one is taken."""

import fcntl
import os

from .odd import Appliance

ATTACHED = []


class Tenant(Appliance):
    @classmethod
    def backend(cls, site):
        for name in os.environ["NPUS"].split(","):
            ATTACHED.append(os.open(f"{os.environ['TMPDIR']}/npu{name}", os.O_CREAT | os.O_RDWR))
            fcntl.flock(ATTACHED[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        return super().backend(site)

    def notes(self):
        return [f"{self.context.config} held {len(ATTACHED)}"]
