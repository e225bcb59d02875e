"""Forks the tests' workers from a process that has already imported torch and transformers.

Those imports take five seconds, a small case takes a tenth of one, and the tests start hundreds of
workers. Each worker is still a new process, which imports truestep and its stack for itself.
`sitecustomize.py` is the other end. The listening socket is this process's standard input.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback

LIBRARIES = (
    "torch._dynamo",
    "torch.distributed.run",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
)
# Read on import, so before a worker could set them. The last leaves CUDA usable after a fork.
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def become(request, streams):
    """Carry on as the interpreter that asked would have, and return its exit status."""
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"])
    sys.path[:] = ["", *request["path"]]
    importlib.invalidate_caches()
    sys.modules["torch"].seed()
    importlib.import_module("numpy.random").seed()
    words = request["words"]
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            sys.modules[words[1]].main()
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as leaving:
        return leaving.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def keep(connection):
    """Start one worker, end it when its stand-in hangs up, and say how it ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    request = json.loads(connection.makefile().readline())
    if not (worker := os.fork()):
        connection.close()
        status = become(request, streams)
        sys.stdout.flush()
        os._exit(status)

    def end_on_hang_up():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGTERM)

    threading.Thread(target=end_on_hang_up, daemon=True).start()
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)  # whatever it started
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(str(status).encode())


def main():
    listener, parent, is_warm = socket.socket(fileno=os.dup(0)), int(sys.argv[1]), False
    while os.getppid() == parent:
        if not select.select([listener], [], [], 1)[0]:
            continue
        if not is_warm:  # only now, since many tests start no worker
            os.environ.update(VARIABLES)
            for library in LIBRARIES:
                importlib.import_module(library)
            gc.freeze()
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
            is_warm = True
        with listener.accept()[0] as connection:
            if not os.fork():
                try:
                    listener.close()
                    keep(connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
