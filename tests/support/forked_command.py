"""What the fork server imports once, and what each of its children runs."""

import gc
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

from jaxserve.commands.cli import main

with mock.patch.dict(os.environ, TRANSFORMERS_NO_ADVISORY_WARNINGS="1"):
    for name in ("jaxserve.server.main", "jaxserve.server.lifetime", "transformers.models.auto.tokenization_auto"):
        importlib.import_module(name)


def run(arguments, log_file, env):
    gc.freeze()  # Or the first collection would copy every page.
    os.environ.clear()
    os.environ.update(env)
    with Path(log_file).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.exit(main(arguments))
