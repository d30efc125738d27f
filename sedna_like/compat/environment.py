"""Read settings from Sedna's environment variables and from SEDNA_LIKE_* ones."""

from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin

import msgspec

from sedna_like.compat.common.config import Context
from sedna_like.errors import InputError
from sedna_like.settings.address import Address


def parsed(value: object, kind: Any, name: str) -> Any:
    """Convert a setting's value, such as an environment variable's text, to the type `kind`.

    If it cannot be converted, raise an `InputError` that calls the setting `name`.
    """
    try:
        plain = value.item() if hasattr(value, "item") else value
        return msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is {value!r}: {error}. Correct it.") from None


def variable(name: str, kind: Any, default: Any = None) -> Any:
    if (text := Context.get_parameters(name)) is None:
        return default
    return parsed(text.split() if get_origin(kind) is tuple else text, kind, name)


def own_settings(settings: Any, **given: Any) -> dict[str, Any]:
    """Read a settings dataclass's fields from environment variables, and return them as a dict.

    A field such as `tls_dir` is read from SEDNA_LIKE_TLS_DIR, and is left out if that is not set.
    `given` holds what the script and Sedna's variables have set, or None where they have not. A
    variable that contradicts one of these is refused, since either choice would ignore the other.
    """
    found = {name: value for name, value in given.items() if value is not None}
    for field in fields(settings):
        kind = field.type
        kind = str if isinstance(kind, UnionType) and str in get_args(kind) else kind
        name = f"SEDNA_LIKE_{field.name.upper()}"
        value = variable(name, kind)
        if value is not None and found.setdefault(field.name, value) != value:
            raise InputError(
                f"{name} is {value!r}, but the script or one of Sedna's variables sets "
                f"{field.name} to {found[field.name]!r}. Unset {name}, or make the two agree."
            )
    return found


def security() -> dict[str, Any]:
    return {
        "tls_dir": variable("SEDNA_LIKE_TLS_DIR", str),
        "insecure": variable("SEDNA_LIKE_INSECURE", bool, False),
    }


def address(
    prefix: str, default_port: int, own: str = "", host: str | None = None, port: Any = None
) -> str:
    """Return "HOST:PORT" from the environment variables <prefix>_IP and <prefix>_PORT.

    The arguments `host` and `port` override them, and the variable named `own` supplies what they
    leave out. The default host is 127.0.0.1. For a server (a prefix ending in _BIND) it is 0.0.0.0
    instead, if TLS or SEDNA_LIKE_INSECURE is set.
    """
    may_leave = any(security().values())
    default_host = "0.0.0.0" if may_leave and prefix.endswith("_BIND") else "127.0.0.1"
    if text := variable(own, str):
        default_host, default_port = Address.parse(text, own)
    found = Address(
        host or variable(f"{prefix}_IP", str, default_host),
        parsed(port, int, "The port") if port else variable(f"{prefix}_PORT", int, default_port),
    )
    if not (may_leave or found.is_loopback):
        raise InputError(
            f"{found} is beyond this machine, where plaintext is refused. Set SEDNA_LIKE_TLS_DIR, "
            "or SEDNA_LIKE_INSECURE=true on a network that you trust. See docs/reference/sedna.md."
        )
    return str(found)
