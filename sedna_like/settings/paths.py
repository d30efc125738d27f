"""Make the paths among the settings absolute."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

_URL = re.compile(r"\w{2,}:[/\\]|s3:", re.IGNORECASE)


def with_absolute_paths(settings: Any, kind: Any = None) -> dict[str, Any]:
    """Return the settings as keyword arguments, with each local path made absolute.

    The paths then stay right if the user's code calls `os.chdir`.

    With `kind`, a class of settings, only its fields are returned.
    """
    keywords = {}
    for field in fields(kind or settings):
        value = keywords[field.name] = getattr(settings, field.name)
        is_path = Path in get_args(field.type) and isinstance(value, str | Path)
        if is_path and value and not _URL.match(str(value)):
            slash = "/" if str(value).endswith("/") else ""  # it marks a folder
            keywords[field.name] = f"{Path(value).expanduser().absolute()}{slash}"
    return keywords
