"""Write the chart's CustomResourceDefinition, from the types in sedna_like/k8s/resource.py."""

import sys
from pathlib import Path
from typing import Any, get_args

import docstring_parser
import msgspec
import yaml

from sedna_like.k8s import resource
from sedna_like.k8s.status import Phase
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.strategies.registry import BY_NAME

TARGET = Path(__file__).parents[1] / "deploy/helm/sedna-like/crds/federatedlearningjobs.yaml"

Schema = dict[str, Any]

# What FederatedJob.parse checks across fields, so that `kubectl apply` refuses it too.
SPEC_RULES = {
    "has(self.store.url) != has(self.store.claim)": "give the store either a url or a claim",
    "!has(self.store.url) || has(self.store.credentialsSecret) || has(self.store.serviceAccount)": (
        "a store with a url needs a credentialsSecret or a serviceAccount"
    ),
    **{
        f"!has(self.aggregator.{field}) || self.aggregator.{field} <= size(self.sites)": (
            f"{field} cannot exceed the number of sites"
        )
        for field in ("quorum", "sampleSize")
    },
    "self.aggregator.strategy.contains(':') || "
    f"self.aggregator.strategy.lowerAscii() in {list(BY_NAME)}": (
        f"strategy is file.py:Name, or one of: {', '.join(BY_NAME)}"
    ),
    "has(self.aggregator.bestMetric) ? self.aggregator.bestMetric.matches('^(max|min):.+') : "
    "!has(self.aggregator.patience)": (
        "give bestMetric with its direction, such as max:accuracy or min:loss"
    ),
    "self.aggregator.rounds > 0 || has(self.aggregator.initialModel)": (
        "with 0 rounds, give the initialModel that the sites are to evaluate"
    ),
    "!has(self.aggregator.hyperparameters) || !has(self.aggregator.hyperparameterSchedule)": (
        "give the aggregator either hyperparameters or a hyperparameterSchedule"
    ),
    **{
        f"{unless}has(self.worker.{field}) || self.sites.all(s, s.external || has(s.{field}))": (
            f"give {field} in worker, or in every site"
        )
        for field, unless in (("estimator", "has(self.aggregator.analysis) || "), ("trainData", ""))
    },
    "has(self.outside) || self.sites.all(s, !s.external && !(has(s.useOutsideAddress) ? "
    "s.useOutsideAddress : has(self.worker.useOutsideAddress) && self.worker.useOutsideAddress))": (
        "a site that joins from outside needs outside.address"
    ),
}
COLUMNS = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Round", "type": "integer", "jsonPath": ".status.round"},
    {"name": "Workers", "type": "string", "jsonPath": ".status.workers"},
    {
        "name": "Problem",
        "type": "string",
        "jsonPath": ".status.conditions[?(@.type=='Degraded')].reason",
        "priority": 1,
    },
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]


def descriptions(owner: type) -> dict[str, str]:
    """Return the docstring of each field that `owner` has, by the field's name."""
    sources = [base for each in (*resource.settings_classes(owner), owner) for base in each.__mro__]
    # Aggregator and Worker are put together at run time, and so have no source to read.
    written = [
        each
        for each in sources
        if each.__module__.startswith("sedna_like")
        and each not in (resource.Aggregator, resource.Worker)
    ]
    return {
        field.arg_name: " ".join(field.description.split())
        for each in written
        for field in docstring_parser.parse_from_object(each).params
        if field.description
    }


def structural(schema: Schema, definitions: Schema) -> Schema:
    """Turn JSON Schema into Kubernetes' dialect, which has no references and no null."""
    schema = dict(schema)
    if choices := schema.pop("anyOf", None):
        [choice] = [each for each in choices if each.get("type") != "null"]
        schema |= choice
    if reference := schema.pop("$ref", None):
        schema |= definitions[reference.rpartition("/")[2]]
    if schema.get("default") in (None, {}):
        schema.pop("default", None)
    if "exclusiveMinimum" in schema:
        schema |= {"minimum": schema["exclusiveMinimum"], "exclusiveMinimum": True}
    if "enum" in schema:
        schema["type"] = "string"
    if "items" in schema:
        schema["items"] = structural(schema["items"], definitions)
    if "properties" in schema:
        owner = getattr(resource, schema.pop("title"))
        texts = descriptions(owner)
        schema["properties"] = {
            field.encode_name: {"description": texts[field.name]}
            | structural(schema["properties"][field.encode_name], definitions)
            for field in msgspec.structs.fields(owner)
        }
        del schema["additionalProperties"]
    elif schema["type"] == "object":
        schema["x-kubernetes-preserve-unknown-fields"] = True
    return {key: value for key, value in schema.items() if value != []}


def spec_schema() -> Schema:
    [root], definitions = msgspec.json.schema_components([resource.Spec])
    spec = structural(root, definitions)
    for section in ("aggregator", "worker"):
        spec["properties"][section]["default"] = {}
    # Shown by `kubectl get -o yaml`. A worker's would override what the sites share.
    for field in msgspec.structs.fields(resource.Aggregator):
        if (default := getattr(AggregatorSettings, field.name, None)) not in (None, ()):
            spec["properties"]["aggregator"]["properties"][field.encode_name]["default"] = default
    spec["properties"]["sites"] |= keyed_by("name")
    rules = [{"rule": rule, "message": message} for rule, message in SPEC_RULES.items()]
    return spec | {"x-kubernetes-validations": rules}


def status_schema() -> Schema:
    texts = ("type", "status", "reason", "message", "lastTransitionTime")
    condition = record(
        {name: {"type": "string"} for name in texts} | {"observedGeneration": {"type": "integer"}}
    )
    return record(
        {
            "observedGeneration": {"type": "integer"},
            "phase": {"type": "string", "enum": list(get_args(Phase))},
            "round": {"type": "integer", "description": "The last round that is stored."},
            "workers": {"type": "string", "description": "Sites connected, out of all."},
            "conditions": {
                "type": "array",
                "items": condition | {"required": ["type", "status"]},
                **keyed_by("type"),
            },
        }
    )


def record(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


def keyed_by(key: str) -> Schema:
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}


def definition() -> Schema:
    metadata = record({"name": msgspec.json.schema(resource.JobName)})
    root = record({"metadata": metadata, "spec": spec_schema(), "status": status_schema()})
    about = {
        "description": "An aggregator and its workers, which train one model.",
        "required": ["spec"],
    }
    version = {
        "name": resource.API_VERSION.partition("/")[2],
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": COLUMNS,
        "schema": {"openAPIV3Schema": about | root},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.PLURAL}.{resource.GROUP}"},
        "spec": {
            "group": resource.GROUP,
            "scope": "Namespaced",
            "names": {"kind": resource.KIND, "plural": resource.PLURAL, "shortNames": ["flj"]},
            "versions": [version],
        },
    }


if __name__ == "__main__":
    # By way of JSON, so that YAML finds no shared lists to make anchors of.
    plain = msgspec.json.decode(msgspec.json.encode(definition()))
    text = yaml.safe_dump(plain, sort_keys=False, width=100)
    target = Path(sys.argv[1]) if sys.argv[1:] else TARGET
    target.write_text(f"# Written by scripts/generate_crd.py. Do not edit.\n{text}")
