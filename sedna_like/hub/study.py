"""Read a study's TOML file, and the files that it names, into a job. Nothing is executed."""

import ast
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from sedna_like.data.readers.files import read_text, read_toml
from sedna_like.errors import InputError, printable
from sedna_like.hub.job import ALLOWED, FORMAT_VERSION, MAX_MODEL_BYTES, Code, Job, ModelFile
from sedna_like.settings.reading import ReadingSettings

_REQUIRED = {"job": '"risk"', "data": '"heart"', "sites": '["north", "south"]'}
_OWN_KEYS = (
    *_REQUIRED,
    "estimator",
    "analysis",
    "param",
    "strategy_param",
    "schema",
    "initial_model",
)


def read_study(study: str | Path | Mapping[str, Any]) -> tuple[Job, bytes]:
    """Return the job that a TOML file or a dict describes, and its initial model's file if any.

    Paths start from the TOML file's folder, or for a dict from the current folder.
    """
    if isinstance(study, Mapping):
        return _job_of(study, Path())
    keys = read_toml(str(study), 'Write a line for each setting, such as label = "ill".')
    return _job_of(keys, Path(study).expanduser().parent)


def _job_of(study: Mapping[str, Any], folder: Path) -> tuple[Job, bytes]:
    keys = {str(key).replace("-", "_"): _plain(value) for key, value in study.items()}
    if len(keys) < len(study):
        raise InputError("The study has one key twice, with '_' and with '-'. Remove one.")
    for key, example in _REQUIRED.items():
        if key not in keys:
            raise InputError(f"The study lacks {key}. Add a line such as {key} = {example}.")
    own = {key: value for key in _OWN_KEYS if (value := keys.pop(key, None)) is not None}
    own["name"] = own.pop("job", None)
    for part in ("reading", "policy"):
        own[part] = {key: keys.pop(key) for key in ALLOWED[part] if key in keys}
    for key, value in own["reading"].items():
        # As in a worker's flags, one column needs no list, and several labels may have one.
        if isinstance(value, str) != (key == "label"):
            own["reading"][key] = getattr(ReadingSettings.of({key: value}), key)
    for key in ("estimator", "schema", "initial_model"):
        if not isinstance(own.get(key, ""), str):
            raise InputError(f"{key} is a {type(own[key]).__name__}. Give a file's name, as text.")
    model = b""
    if "estimator" in own:
        own["estimator"] = _code_of(own["estimator"], folder)
    if "schema" in own:
        own["schema"] = _schema_of(folder / Path(own["schema"]).expanduser())
    if start := own.get("initial_model"):
        path = folder / Path(start).expanduser()
        if path.is_file() or "/" in start or path.suffix in (".safetensors", ".keras"):
            own["initial_model"], model = _model_of(path)
    try:
        job = msgspec.convert(
            _plain(own) | {"format_version": FORMAT_VERSION, "settings": keys}, Job
        )
    except msgspec.ValidationError as error:
        raise InputError(
            printable(str(error).replace("$.name", "job").replace("$.", ""), 1000)
        ) from error
    _check_param(job)
    return Job.decode(job.encode()), model


def _check_param(job: Job) -> None:
    """Refuse a job's setting that has slipped below [param], where it would have no effect."""
    settings = {*_OWN_KEYS, *(key for part in ALLOWED.values() for key in part)}
    for name in sorted(settings & job.param.keys()):
        if job.estimator and not re.search(rf"\b{name}\b", job.estimator.source):
            raise InputError(
                f"{name} is a setting of the job, but stands under [param], and the estimator does "
                "not name it. In the file, move its line above [param]."
            )


def _plain(value: Any) -> Any:
    """Return a value with lists for its tuples, text for its paths, and Python's own numbers."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _code_of(reference: str, folder: Path) -> Code:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(
            f"estimator is '{printable(reference, 200)}'. Write file.py:Name, since the sites read "
            "and approve that file. It may import what they have installed."
        )
    path = folder / Path(file).expanduser()
    code = Code(name=name, source=read_text(str(path)))
    try:
        nodes = list(ast.walk(ast.parse(code.source, str(path))))
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise InputError(f"{path} is not Python: {printable(str(error))}. Correct it.") from error
    names: set[str] = set()
    for node in nodes:
        match node:
            case ast.ClassDef() | ast.FunctionDef():
                names.add(node.name)
            case ast.Name(ctx=ast.Store()):
                names.add(node.id)
            case ast.Import() | ast.ImportFrom():
                names |= {alias.asname or alias.name for alias in node.names}
                _check_import(node, path)
    if not names & {name, "*"}:
        raise InputError(f"{path} does not define {name}. Check the name after the colon.")
    return code


def _check_import(node: ast.Import | ast.ImportFrom, path: Path) -> None:
    is_from = isinstance(node, ast.ImportFrom)
    modules = [getattr(node, "module", "") or ""] if is_from else [x.name for x in node.names]
    for module in modules:
        neighbour = path.with_name(f"{module.partition('.')[0] or '__init__'}.py")
        if getattr(node, "level", 0) or (neighbour != path and neighbour.is_file()):
            raise InputError(
                f"Line {node.lineno} of {path} imports {neighbour.name} from its own folder, but "
                "the sites get only this one file. Move that code into it."
            )


def _schema_of(path: Path) -> Any:
    from sedna_like.federated.cloud.user_code import given_schema

    return msgspec.to_builtins(given_schema(str(path)))


def _model_of(path: Path) -> tuple[ModelFile, bytes]:
    """Read a model's file as safetensors, the one format that a hub opens."""
    from sedna_like.catalog.references import open_model
    from sedna_like.models.formats import weights_file

    if path.is_file() and path.stat().st_size > MAX_MODEL_BYTES:
        raise InputError(
            f"{path} takes more than {MAX_MODEL_BYTES:,} bytes, the limit for initial_model. Have "
            "the estimator load it at each site."
        )
    stored = open_model(path)
    content, schema = weights_file(stored), msgspec.to_builtins(stored.schema)
    sha256 = hashlib.sha256(content).hexdigest()
    return ModelFile(sha256=sha256, size=len(content), schema=schema), content
