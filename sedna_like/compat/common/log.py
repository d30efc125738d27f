"""The logger that Sedna's scripts write to."""

import logging

from sedna_like.compat.common.config import Context
from sedna_like.monitoring import show_progress

__all__ = ["LOGGER"]

LOGGER = logging.getLogger("sedna_like.compat")

show_progress()
if _level := logging.getLevelNamesMapping().get(Context.get_parameters("LOG_LEVEL", "").upper()):
    logging.getLogger("sedna_like").setLevel(_level)
