"""`killed_steps.py FOLDER`: kill a step with SIGKILL before each of its file operations in turn.

Each works on its own copy of FOLDER/models, which stays as FOLDER/killed-N.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from sedna_like.incremental import retrain
from tests.support.linear_models import Softmax


def step_until(last, new_data, models):
    operations = itertools.count()

    def count(event, arguments):
        is_on_store = event.startswith(("open", "os.")) and str(models) in str(arguments)
        if is_on_store and next(operations) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    retrain("m@production", new_data, models=models, estimator=Softmax)


folder = Path(sys.argv[1])
for last in itertools.count():
    models = shutil.copytree(folder / "models", folder / f"killed-{last}")
    # Forked, because starting Python for each would take a minute.
    if not (child := os.fork()):
        step_until(last, folder / "new.npz", models)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        shutil.rmtree(models)
        sys.exit(status)
