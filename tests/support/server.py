"""Real servers that start sooner: each is forked from a process that has done a server's slow imports.

The engine's process starts as always. What a server does on import or at exit needs `devtools.server.running_server`.
"""

import contextlib
import functools
import multiprocessing
import os
import subprocess

from devtools import server
from devtools.server import SMALL, as_flags
from tests.support.forked_command import run

# For seeded("llama"), whose kernels the `server` fixture checks with the same options.
QUICK_LLAMA = *as_flags(SMALL), "--enforce-eager", "--no-check-kernels"
_READ_ON_IMPORT = "PYTHON", "HF_", "TRANSFORMERS_", "XDG_", "HOME"

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([run.__module__])


class _Fork(contextlib.AbstractContextManager):
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, log, env):
        self._process = _forks.Process(target=run, args=(arguments, log.name, env))
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def __exit__(self, *_):
        self.wait()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("jaxserve", timeout)
        return self.poll()


def _read_on_import(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_ON_IMPORT)}


_USUAL = _read_on_import(os.environ)


def forked(arguments, log, env=None):
    env = dict(env or os.environ)
    is_usual = _read_on_import(env) == _read_on_import(os.environ) == _USUAL
    return (_Fork if is_usual else server.spawned)(arguments, log, env)


running_server = functools.partial(server.running_server, start=forked)
