"""Usage: killed.py MODULE:FUNCTION N ARGUMENTS... Runs `hf-coreset`, and sends itself SIGKILL on the Nth call."""

import itertools
import os
import pkgutil
import signal
import sys

from hf_coreset.cli import main

if __name__ == "__main__":
    module, _, path = sys.argv[1].partition(":")
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    calls = itertools.count(1)
    original = getattr(owner, name)

    def kill_or_call(*args, **kwargs):
        if next(calls) == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, name, kill_or_call)
    main(sys.argv[3:])
