"""Has `server.py` run a worker in this interpreter's place, and ends as that worker ends."""

import os
import sys


def stand_in(words):
    import json
    import signal
    import socket

    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["TESTS_WARM_SOCKET"])
    signal.signal(signal.SIGTERM, lambda *_: connection.shutdown(socket.SHUT_WR))
    request = {"words": words, "folder": os.getcwd(), "path": sys.path, "variables": {**os.environ}}
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps(request).encode() + b"\n")
    status = int(connection.recv(16))
    if status < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


# Any other environment has libraries of its own.
if os.environ.get("TESTS_WARM_PREFIX") == sys.prefix:
    _words = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]
    if _words[:2] == ["-m", "torch.distributed.run"] or "".join(_words[:1]).endswith("/boot.py"):
        stand_in(_words)
