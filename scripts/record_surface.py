"""Write a snapshot of the public surface to tests/compatibility/surface/, a fact on each line.

A change that users can notice then shows in the diff of its commit.
"""

import inspect
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from scripts import surface
from sedna_like.cli.commands import history
from sedna_like.cli.commands.inspect import Summary
from sedna_like.data.schema.description import Description
from sedna_like.data.schema.encoding import Schema
from sedna_like.federated.status import JobStatus
from sedna_like.monitoring import ExitRecord
from sedna_like.storage.records import Contribution
from sedna_like.transport.v1 import federation_pb2, inference_pb2

RECORDS = surface.ROOT / "tests/compatibility/surface"


def python_facts() -> Iterator[str]:
    homes: dict[int, str] = {}
    modules = sorted(surface.public_modules(), key=lambda module: "compat" in module.__name__)
    for module in modules:
        for name, thing in surface.exports(module).items():
            path = f"{module.__name__}.{name}"
            if not (inspect.isclass(thing) or inspect.isroutine(thing)):
                yield path
            elif homes.setdefault(id(thing), path) != path:
                yield f"{path} is {homes[id(thing)]}"
            else:
                yield from _call_facts(path, thing)
                if inspect.isclass(thing):
                    yield from _class_facts(path, thing)


def command_facts() -> Iterator[str]:
    for path, command in surface.commands():
        flags = surface.flags(command)
        yield f"{path} requires {_listed(each.name for each in flags if each.required)}"
        for flag in flags:
            place = "" if flag.index is None else f" at {flag.index}"
            default = "" if flag.required else f" = {flag.field_info.default!r}"
            yield f"{path} {flag.name}{place}: {_type_name(flag.hint)}{default}"
            yield from (f"{path} {flag.name} takes {each}" for each in flag.get_choices() or ())
    yield from _json_facts("sedna-like --outcome-file writes ", ExitRecord)
    yield from (f"sedna-like history --json prints {name}" for name in history.JSON_FIELDS)
    yield from _json_facts("sedna-like history --json prints ", Contribution)
    yield from _json_facts("sedna-like inspect --json prints ", Summary)
    yield from _json_facts("sedna-like status --json prints ", JobStatus)


def protocol_facts() -> Iterator[str]:
    for stubs in (federation_pb2, inference_pb2):
        file = FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb)
        for service in file.service:
            for call in service.method:
                request = "stream " * call.client_streaming + call.input_type
                reply = "stream " * call.server_streaming + call.output_type
                yield f"/{file.package}.{service.name}/{call.name}: {request} -> {reply}"
        for message in file.message_type:
            yield from _message_facts(message.name, message)
    yield from _json_facts("JSON ", Description)
    yield from _json_facts("JSON ", Schema)


def resource_facts() -> Iterator[str]:
    for path in sorted((surface.ROOT / "deploy/helm/sedna-like/crds").glob("*.yaml")):
        spec = yaml.safe_load(path.read_text())["spec"]
        for version in spec["versions"]:
            yield f"{spec['group']}/{version['name']}: {spec['scope']} {json.dumps(spec['names'])}"
            yield from _schema_facts(version["name"], version["schema"]["openAPIV3Schema"])


FACTS = {
    "python": python_facts,
    "commands": command_facts,
    "protocol": protocol_facts,
    "resource": resource_facts,
}


def recorded(part: str) -> set[str]:
    return set((RECORDS / f"{part}.txt").read_text().splitlines())


def _call_facts(path: str, function: Any) -> Iterator[str]:
    parameters = surface.parameters(function)
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = (p.name for p in parameters if p.default is p.empty and p.kind not in variable)
    yield f"{path}() requires {_listed(required)}"
    for position, each in enumerate(parameters):
        by_position = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        bare = each.replace(annotation=each.empty)
        yield f"{path}({bare})" + f" at {position}" * by_position


def _class_facts(path: str, cls: type) -> Iterator[str]:
    for base in cls.__mro__[1:-1]:
        if surface.is_exported(base) or issubclass(base, BaseException | tuple):
            yield f"{path} derives from {base.__name__}"
    if inspect.isabstract(cls):
        yield f"{path} needs a subclass to define {_listed(cls.__abstractmethods__)}"
    yield from (f"{path}.{name}" for name in surface.attributes(cls))
    for name, method in surface.methods(cls).items():
        yield from _call_facts(f"{path}.{name}", method)


def _message_facts(path: str, message: Any) -> Iterator[str]:
    for field in message.field:
        kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
        repeated = "repeated " * (field.label == field.LABEL_REPEATED)
        oneof = " in a oneof" * field.HasField("oneof_index")
        yield f"{path}.{field.name} = {field.number}: {repeated}{kind}{oneof}"
    for enum in message.enum_type:
        yield from (f"{path}.{enum.name}.{each.name} = {each.number}" for each in enum.value)
    for nested in message.nested_type:
        yield from _message_facts(f"{path}.{nested.name}", nested)


def _json_facts(prefix: str, kind: type) -> Iterator[str]:
    schema = msgspec.json.schema(kind)
    for name, definition in schema["$defs"].items():
        definition.pop("required", None)  # a field that is added is always written
        for field in definition.get("properties", {}).values():
            if field.get("default") == {}:  # which only newer versions of msgspec mention
                del field["default"]
        yield from _schema_facts(f"{prefix}{name}", definition)


def _schema_facts(path: str, schema: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each field of a JSON schema, with all of that field's limits."""
    rules = {key: value for key, value in schema.items() if key not in ("description", "title")}
    children = {f"{path}.{name}": child for name, child in rules.pop("properties", {}).items()}
    if "items" in rules and isinstance(rules["items"], dict):
        children[f"{path}[]"] = rules.pop("items")
    if validations := rules.pop("x-kubernetes-validations", None):
        rules["rules"] = [each["rule"] for each in validations]
    yield f"{path}: {json.dumps(rules, sort_keys=True)}"
    for child_path, child in children.items():
        yield from _schema_facts(child_path, child)


def _type_name(hint: Any) -> str:
    name = hint.__name__ if type(hint) is type else str(hint)
    return "a choice" if "Literal" in name else name.replace("pathlib._local", "pathlib")


def _listed(names: Any) -> str:
    return ", ".join(sorted(names)) or "nothing"


if __name__ == "__main__":
    for part, facts in FACTS.items():
        lines = sorted(set(facts()))
        (RECORDS / f"{part}.txt").write_text("".join(f"{line}\n" for line in lines))
