"""A process that imports torch once, and forks a child for each script. That saves most of a short job's time.

A child switches the plugin on as the .pth file would, runs its script as `__main__`, and ends as any Python does.
But torch and Dynamo are imported before it begins, so it is no use to a test of imports or of what they read.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import types


class Nursery:
    """It ends when this process does."""

    def __init__(self, env):
        self._lock = threading.Lock()
        # Under a name that is not the user's, as if each script had been started by itself.
        start = f"exec(compile(open({__file__!r}).read(), '<frozen nursery>', 'exec'))"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen([sys.executable, "-c", start], env=env, **pipes)

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            return json.loads(self._server.stdout.readline())

    def start(self, argv, folder, env, at_a_terminal=False):
        """Its output goes to `stdout` and `stderr` in the folder."""
        job = {"argv": list(map(str, argv)), "folder": str(folder), "env": env, "at_a_terminal": at_a_terminal}
        return Child(self, self.ask(start=job))


class Child:
    """What the tests need of a `subprocess.Popen`."""

    def __init__(self, nursery, pid):
        self._nursery = nursery
        self.pid = pid
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._nursery.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def serve():
    """Returns only in a child, with its job."""
    with open(0, closefd=False) as requests:
        for request in map(json.loads, requests):
            if "poll" in request:
                ended, status = os.waitpid(request["poll"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            elif (answer := os.fork()) == 0:
                os.setsid()
                return request["start"]
            else:
                while os.getpgid(answer) != answer:  # Until then, it could not be killed with its own children.
                    time.sleep(0.001)
            os.write(1, f"{json.dumps(answer)}\n".encode())
    os._exit(0)


def become(argv, folder, env, at_a_terminal):
    os.chdir(folder)
    os.dup2(os.pipe()[0] if at_a_terminal else os.open(os.devnull, os.O_RDONLY), 0)  # Nobody types.
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.path[0] = argv, os.path.dirname(argv[0])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = argv[0]
    if env.get("OTEL_TORCH_ENABLED"):
        from otel_torch import _boot

        _boot.from_environment()
    with open(argv[0], "rb") as script:
        code = compile(script.read(), argv[0], "exec")
    exec(code, vars(main))


if __name__ == "__main__":
    import torch
    import torch._dynamo
    import torch.distributed.checkpoint

    torch.optim.SGD([torch.ones(1, requires_grad=True)])  # The first one imports some more.
    itself = sys.modules["__main__"]  # A child replaces it there, and still runs its code.
    become(**serve())
