"""The log, as text or as JSON."""

import logging
import sys

TEXT_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def show_progress() -> None:
    """Log to stderr, unless the program has set logging up itself: a wait must not be silent."""
    logger = logging.getLogger("sedna_like")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(TEXT_FORMAT))
        logger.addHandler(handler)
        # TensorFlow gives the root logger a handler later, which would print each line again.
        logger.propagate = False


def log_as_json() -> None:
    """Write each record, warning and uncaught exception of the process as one line of JSON."""
    from pythonjsonlogger.json import JsonFormatter

    names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")
    )
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda *raised: logging.critical("%r", raised[1], exc_info=raised)
