"""Expand the FederatedLearningJobs in a YAML file into manifests that need no operator."""

import re
from pathlib import Path
from typing import Any

import yaml

from sedna_like.data.readers.files import read_text
from sedna_like.errors import InputError
from sedna_like.k8s.images import Images
from sedna_like.k8s.keys import issue_keys
from sedna_like.k8s.manifests import manifests
from sedna_like.k8s.resource import KIND, FederatedJob


class _Loader(yaml.SafeLoader):
    """A YAML reader that refuses a key given twice, where PyYAML would keep only the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"line {line} repeats the key {key.value!r}. Merge the two.")
            seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    """A YAML writer for Kubernetes manifests that repeats values instead of using YAML anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


# Where PyYAML and kubectl differ, a file must mean what it means to kubectl: 1e-3 is a number,
# a date is text, and the text "y" needs its quotes.
_EXPONENT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)[eE][-+]?[0-9]+$")
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, None)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("[yYnN]$"), None)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def render_file(path: Path, images: Images) -> str:
    """Return a YAML file's text with each FederatedLearningJob replaced by Kubernetes manifests.

    The manifests hold new TLS keys. Other documents pass through.
    """
    text = read_text(str(path))
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as YAML: {error}") from error
    if not any(map(_is_job, documents)):
        raise InputError(f"{path} has no document whose kind is {KIND}.")
    rendered = []
    for document in documents:
        if _is_job(document):
            job = FederatedJob.parse(document)
            rendered += manifests(job, issue_keys(job), images)
        else:
            rendered.append(document)
    return yaml.dump_all(rendered, Dumper=_Dumper, sort_keys=False)


def _is_job(document: object) -> bool:
    return isinstance(document, dict) and document.get("kind") == KIND
