"""The entry point of `sedna-like`: it registers the commands, and turns errors into exit codes."""

import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from cyclopts import App, CycloptsError, Group, MissingArgumentError, Parameter
from cyclopts.config import Env

from sedna_like import interrupts
from sedna_like.cli import commands
from sedna_like.cli.config import ConfigFile
from sedna_like.cli.help import TidyFormatter
from sedna_like.errors import EstimatorError, SednaLikeError, SetupError, printable
from sedna_like.loading import UserModuleError

# Kubernetes keeps 4,096 bytes of a termination message, and a character can take four.
_OUTCOME_CHARACTERS = 1_000
_ENVIRONMENT = Env("SEDNA_LIKE_", command=False, show=False)

app = App(
    name="sedna-like",
    help="Federated learning between edge sites and the cloud.",
    help_format="plaintext",
    help_formatter=TidyFormatter(),
    help_epilogue=(
        "Each flag can also be set in the environment: --round-timeout as SEDNA_LIKE_ROUND_TIMEOUT."
    ),
    config=_ENVIRONMENT,
    # A flag that takes a list takes one value or more, and can be repeated.
    default_parameter=Parameter(negative=False, consume_multiple=1),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
    exit_on_error=False,
    print_error=False,
)
app.meta.suppress_keyboard_interrupt = False
for title, names in commands.BY_USER.items():
    group = Group.create_ordered(title)
    for place, name in enumerate(names):
        app.command(getattr(import_module(f"{commands.__name__}.{name}"), name))
        app[name].group, app[name].sort_key = group, place
app["--help"].group = app["--version"].group = Group.create_ordered("About this program")
app.meta.group_parameters = Group.create_ordered("For every command")


@app.meta.default
def _launch(
    *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
    config: Annotated[
        Path | None,
        Parameter(help="A TOML file with a key for each flag. Flags and variables override it."),
    ] = None,
    debug: Annotated[bool, Parameter(help="Show the traceback of an error.")] = False,
    log_format: Annotated[
        Literal["text", "json"], Parameter(help="With json, each line of the log is an object.")
    ] = "text",
    outcome_file: Annotated[
        Path | None, Parameter(help="Where to write, as JSON, how the command ended.")
    ] = None,
) -> int:
    from sedna_like.monitoring import TEXT_FORMAT, ExitRecord, log_as_json

    if log_format == "json":
        log_as_json()
    else:
        logging.basicConfig(format=TEXT_FORMAT)
    logging.getLogger("sedna_like").setLevel(logging.INFO)
    outcome_file = outcome_file and outcome_file.absolute()

    def fail(error: BaseException) -> int:
        status, message = _explain(error)
        if outcome_file:
            told = (isinstance(error, SednaLikeError) and error.outcome) or message
            ExitRecord(error=printable(told, _OUTCOME_CHARACTERS)).write(outcome_file)
        _show(error, message, debug=debug, as_log=log_format == "json")
        return status

    if interrupts.last_resort:
        interrupts.last_resort = lambda error: os._exit(fail(error))
    try:
        if config:
            app.config = _ENVIRONMENT, ConfigFile(config)
        # Only the aggregator returns anything: the number of its last round.
        outcome = ExitRecord(round=app(tokens))
    except (SednaLikeError, CycloptsError, ModuleNotFoundError, KeyboardInterrupt) as error:
        return fail(error)
    finally:
        app.config = _ENVIRONMENT
    if outcome_file:
        outcome.write(outcome_file)
    return 0


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, SednaLikeError):
        return error.exit_code, str(error)
    if isinstance(error, ModuleNotFoundError):  # as after an install from a list in deploy/
        return SetupError.exit_code, (
            f"{error}. This command needs that library, so install it with pip."
        )
    # cyclopts would say that it "requires an argument", as though it had been typed.
    is_missing = isinstance(error, MissingArgumentError) and error.keyword is None
    if isinstance(error, CycloptsError) and is_missing and error.argument:
        unknown = f" Unknown: {' '.join(error.unused_tokens)}." if error.unused_tokens else ""
        return 2, f"{error.argument.name} is required.{unknown} See --help."
    if isinstance(error, CycloptsError):
        return 2, f"{error} See --help."
    # Set in a pod, whose Job must not count a stop as a failure.
    status = int(os.environ.get("SEDNA_LIKE_STOPPED_STATUS", "1"))
    return status, "Stopped. Nothing stored is lost: run the same command to resume."


def _show(error: BaseException, message: str, *, debug: bool = False, as_log: bool = False) -> None:
    is_users = isinstance(error, EstimatorError | UserModuleError)
    traced = error if debug else error.__cause__ if is_users else None
    if as_log:
        logging.getLogger("sedna_like").error("%s", message, exc_info=traced)
        return
    if traced:
        traceback.print_exception(traced)
    print(message if isinstance(error, KeyboardInterrupt) else f"Error: {message}", file=sys.stderr)


def run(arguments: Sequence[str]) -> int:
    """Run `sedna-like` with these command-line arguments, and return its exit status."""
    try:
        return app.meta(arguments) or 0
    except (CycloptsError, KeyboardInterrupt) as error:
        status, message = _explain(error)
        _show(error, message)
        return status


def main() -> NoReturn:
    # SIGINT too, since a shell script starts its background commands with that one ignored.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    # TensorFlow's notes about CPUs and missing GPUs would bury our own output.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # A label such as 'Köln' must not end a command whose output cannot spell it.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Only `main` may force the process to exit. `_launch` then adds the error message.
    interrupts.last_resort = lambda _: os._exit(1)
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    if status:
        # Python would wait for each thread that the user's code has left running.
        deadline = threading.Timer(interrupts.GRACE_SECONDS, os._exit, [status])
        deadline.daemon = True
        deadline.start()
    sys.exit(status)
