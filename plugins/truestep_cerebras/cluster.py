"""Asking a cluster, before any job, whether its nodes can reach our folders."""

from __future__ import annotations

import contextlib
import socket
import stat
import tempfile
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

from truestep import SetupError
from truestep_cerebras import sdk
from truestep_cerebras.settings import Settings

_CONNECT_SECONDS = 20


def require_listener(address: str) -> None:
    """The SDK would try a dead address until the case's time is up."""
    host, _, port = address.partition(":")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(
            f"the cluster at {address} cannot be reached: {error}. Correct mgmt_address, or leave "
            "it out to run on the SDK's CPU backend"
        ) from None


@contextlib.contextmanager
def connect(settings: Settings) -> Iterator[Cluster]:
    """Its folders have been checked. Any error of the SDK's inside becomes a `SetupError`."""
    from cerebras.appliance.appliance_manager import ApplianceManager, FrameworkType
    from cerebras.appliance.cluster.client import ClusterManagementClient

    config = sdk.cluster_config(settings, sdk.CODE)
    with tempfile.TemporaryDirectory() as logs:
        try:
            manager = ApplianceManager(config, None, "unused", logs, FrameworkType.PYTORCH)
            with ClusterManagementClient(**manager._mgmt_client_args) as client:
                if client.is_cluster_semver_available() and not config.disable_version_check:
                    client.assert_compatible_cluster_software()
                yield Cluster(settings, manager, client)
        except SetupError:
            raise
        except Exception as error:
            raise SetupError(f"the cluster at {settings.address}: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    words = " ".join(str(getattr(error, "details", error.__str__)()).split()).rstrip(".")
    if words.startswith("Failed to ping"):
        cure = "The SDK pings the host before each job: install ping, or use a node that may ping"
    elif type(error).__name__ == "ApplianceVersionError":
        cure = "Install the cluster's release of cerebras-pytorch, or set disable_version_check"
    elif "'-m', 'pip'" in words:
        cure = "The SDK lists the environment's packages with pip: install pip there"
    elif "editable package" in words:
        cure = "Install that package without -e, or set automount=false"
    else:
        cure = "Check mgmt_namespace and credentials_path, and your access to the cluster"
    return f"{words}. {cure}"


class Cluster:
    """The SDK would only log a warning for a folder that is out of reach, and start the job."""

    def __init__(self, settings: Settings, manager: Any, client: Any) -> None:
        self.manager, self.client = manager, client
        self._is_checked = settings.cluster.get("disable_mount_check") is not True
        self.volumes = [
            Path(volume.nfs.container_path or volume.host_path.container_path)
            for volume in client.get_volumes(include_internal_volumes=True).items
        ]
        self._require_volume(sdk.CODE, "the work folder", "give one there as --truestep-workdir")
        for folder in settings.cluster.get("mount_dirs", ()):
            self._require_volume(Path(folder), "mount_dirs", "move it there, or leave it out")
        if manager.cluster_config.automount:
            manager.configure_cluster_volumes(client)
        # The others are the site's own, and may have another path on the cluster.
        self.mounts = [m.path for m in manager.mgmt_mount_dirs if m.path == m.container_path]
        for folder in outermost(self.mounts, self.volumes):
            self.require_open(Path(folder))
        for folder in settings.cluster.get("python_paths", ()):
            if self._is_checked and not self.is_mounted(Path(folder).resolve()):
                raise SetupError(
                    f"python_paths has {folder}, which the cluster would not mount; "
                    f"put it on a volume ({self._listed()}), and add it to mount_dirs"
                )

    def is_mounted(self, path: Path) -> bool:
        return any(_shows(Path(mount), path, self.volumes) for mount in self.mounts)

    def volume_of(self, path: Path) -> Path | None:
        return _volume(path, self.volumes)

    def _listed(self) -> str:
        return ", ".join(map(str, self.volumes)) or "it has none; ask its administrator for one"

    def _require_volume(self, path: Path, what: str, cure: str) -> None:
        if self._is_checked and not self.volume_of(path):
            raise SetupError(
                f"the cluster's input workers cannot read {path} ({what}), which is on none of its "
                f"volumes ({self._listed()}); {cure}. If they can, set disable_mount_check=true"
            )

    def require_open(self, mount: Path) -> None:
        """The cluster mounts as root, whom NFS takes for a stranger."""
        volume = self.volume_of(mount)
        if not self._is_checked or volume in (None, mount):
            return
        way = [folder for folder in (*mount.parents[::-1], mount) if _is_within(folder, volume)]
        if closed := [str(folder) for folder in way if not folder.stat().st_mode & stat.S_IXOTH]:
            raise SetupError(
                f"the cluster cannot mount {mount}, since other users may not pass through "
                f"{', '.join(closed)}. Have the whole volume mounted with mount_dirs={volume}, or "
                "give those folders `chmod o+x` and run with `umask 022`"
            )


def outermost(mounts: Iterable[str], volumes: Iterable[str | Path]) -> list[str]:
    """A mount within another of its volume shows no more, and can fail on the folders between."""
    paths, roots = set(map(Path, mounts)), list(map(Path, volumes))
    return sorted(str(p) for p in paths if not any(_shows(o, p, roots) for o in paths - {p}))


def _shows(mount: Path, path: Path, volumes: Sequence[Path]) -> bool:
    return _is_within(path, mount) and _volume(path, volumes) == _volume(mount, volumes)


def _volume(path: Path, volumes: Sequence[Path]) -> Path | None:
    return max((volume for volume in volumes if _is_within(path, volume)), default=None)


def _is_within(path: Path, folder: Path | None) -> bool:
    return folder in (path, *path.parents)
