"""The Python environment of a cluster's input workers: an image, or else ours, mounted.

Each process of the SDK asks for an image, and without one copies its whole environment. Every job
here has a process, so this is settled once for the run, and each job is given the answer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import shutil
import site
import time
from pathlib import Path
from typing import Any, Iterator

from truestep import Context, SetupError
from truestep_cerebras import cluster
from truestep_cerebras.settings import Settings

_POLL_SECONDS = 5
_OWN_CURE = "build the environment on one of the cluster's volumes, and give it as --target-python"


@dataclasses.dataclass(frozen=True)
class Environment:
    note: str
    volumes: list[str]
    mounts: list[str]
    python_paths: list[str]
    image: str = ""
    packages: str = ""
    """The folder that is mounted where there is no image."""
    own_mount: bool = False

    def give_to_the_sdk(self) -> None:
        """For the rest of this process, in place of the step in which it would ask."""
        from cerebras.appliance.appliance_manager import ApplianceManager
        from cerebras.appliance.cluster.client import MountDir, UserSidecarEnv

        @contextlib.contextmanager
        def settled(manager: Any, should_skip: bool = False) -> Iterator[None]:
            config = manager.cluster_config
            own = [mount.path for mount in config.mount_dirs if mount.path == mount.container_path]
            config.mount_dirs = cluster.outermost([*own, *self.mounts], self.volumes)
            config.python_paths = [*config.python_paths, *self.python_paths]
            manager.set_sidecar_image(self.image)
            if self.packages:
                mount = MountDir(self.packages, self.packages) if self.own_mount else None
                manager._user_sidecar_env = UserSidecarEnv(mount, self.packages)
            yield

        ApplianceManager.build_worker_image = settled


def prepared(settings: Settings, context: Context) -> Environment:
    """The file outlives this worker and ends with the run, since clusters discard images."""
    file = context.scratch.parent / "cerebras-environment.json"
    if file.exists():
        return Environment(**json.loads(file.read_text(encoding="utf-8")))
    began = time.monotonic()
    with context.compiling():
        environment = _prepare(settings, context)
    file.write_text(json.dumps(dataclasses.asdict(environment)), encoding="utf-8")
    if time.monotonic() - began > _POLL_SECONDS:
        time.sleep(2)  # pytest sees the gap, and gives the first job a whole limit of its own
    return environment


def _prepare(settings: Settings, context: Context) -> Environment:
    with cluster.connect(settings) as remote:
        paths = (list(map(str, remote.volumes)), remote.mounts, remote.manager.mgmt_python_paths)
        with _saying(context, f"waiting up to {settings.image_wait} s (image_wait) for an image"):
            image, why_none = _image(remote, settings.image_wait)
        if image:
            return Environment(f"the input workers run the image {image}", *paths, image=image)
        packages = Path(site.getsitepackages()[0]).resolve()
        if not remote.volume_of(packages):
            with _saying(context, f"copying {packages} to the work folder, since {why_none}"):
                packages = _copy(packages, context.cache, why_none)
        if is_apart := not remote.is_mounted(packages):
            remote.require_open(packages)
        # As the SDK does: a newer cluster drops a needless mount by itself.
        own_mount = is_apart or remote.client.is_mount_dir_dedupe_available()
        note = f"the input workers mount {packages}, since {why_none}"
        return Environment(note, *paths, packages=str(packages), own_mount=own_mount)


def _saying(context: Context, what: str) -> Any:
    print(what, flush=True)  # the end of the log is shown if the time runs out
    return context.doing(what)


def _frozen() -> list[str]:
    from cerebras.appliance.utils.pip import pip_freeze

    frozen: list[str] = pip_freeze(exclude_editable=True)
    return frozen


def _image(remote: cluster.Cluster, seconds: int) -> tuple[str, str]:
    """Its name, or else why there is none."""
    from cerebras.appliance.appliance_manager import JobStatus
    from cerebras.appliance.utils.pip import pip_config_list

    if not seconds:
        return "", "image_wait is 0"
    client, deadline = remote.client, time.monotonic() + seconds
    asked = state = client.init_image_build_job(
        remote.manager.construct_debug_args(), pip_config_list(), _frozen()
    )
    if asked.mount_user_venv:
        return "", "the cluster builds no images"
    while not state.image_ready:
        state = client.get_image_build_job(asked.job_id, asked.image_reference)
        if state.status == JobStatus.JOB_STATUS_FAILED:
            last = state.build_log_content.strip().rpartition("\n")[2][:300]
            return "", f"the cluster failed to build an image in job {asked.job_id} ({last})"
        if not state.image_ready:
            if (left := deadline - time.monotonic()) <= 0:
                return "", f"job {asked.job_id} had built no image after {seconds} s (image_wait)"
            time.sleep(min(_POLL_SECONDS, left))
    return asked.image_reference, ""


def _copy(packages: Path, cache: Path, why: str) -> Path:
    """It serves later runs too, for as long as the same releases are installed."""
    from filelock import FileLock  # torch requires it

    key = hashlib.sha256(repr((str(packages), _frozen())).encode()).hexdigest()[:12]
    copy, draft = cache / f"packages-{key}", cache / "packages.draft"
    with FileLock(cache / "packages.lock"):
        if copy.exists():
            return copy
        shutil.rmtree(draft, ignore_errors=True)
        try:
            size = sum(path.lstat().st_size for path in packages.rglob("*"))
            if size > (free := shutil.disk_usage(cache).free):
                raise OSError(f"it takes {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
            # Links are followed, since their targets are out of the cluster's reach too.
            shutil.copytree(packages, draft, ignore_dangling_symlinks=True)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise SetupError(
                f"the cluster needs a copy of {packages} in {cache}, since {why}, and that cannot "
                f"be made: {str(error)[:300]}. Make room, or {_OWN_CURE}"
            ) from None
        draft.rename(copy)
    return copy
