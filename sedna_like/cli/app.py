"""The list of commands, and how the process ends."""

import logging
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

from cyclopts import App, CycloptsError, Parameter
from cyclopts.config import Env

from sedna_like.cli import commands
from sedna_like.errors import EstimatorError, SednaLikeError
from sedna_like.loading import UserModuleError

app = App(
    name="sedna-like",
    help="Federated learning between edge sites and the cloud.",
    help_format="plaintext",
    config=Env("SEDNA_LIKE_", command=False),
    default_parameter=Parameter(negative=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
    exit_on_error=False,
    print_error=False,
)
app.meta.suppress_keyboard_interrupt = False
for module in pkgutil.iter_modules(commands.__path__):
    app.command(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))


@app.meta.default
def _launch(
    *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
    debug: Annotated[bool, Parameter(help="Show the traceback of an error.")] = False,
) -> int:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("sedna_like").setLevel(logging.INFO)
    try:
        app(tokens)
    except SednaLikeError as error:
        if debug:
            traceback.print_exception(error)
        elif isinstance(error, EstimatorError | UserModuleError) and error.__cause__:
            traceback.print_exception(error.__cause__)
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    return 0


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    try:
        return app.meta(arguments) or 0
    except CycloptsError as error:
        print(f"Error: {error} See --help.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. Nothing stored is lost: run the same command to resume.", file=sys.stderr)
        return 1


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # TensorFlow's notes about CPUs and missing GPUs would bury our own output.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.exit(run(sys.argv[1:]))
