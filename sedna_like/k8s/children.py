"""Create, update and delete the Kubernetes objects that a FederatedLearningJob owns."""

import base64
import hashlib
import json
import os
from collections.abc import Container
from functools import cache

from sedna_like.errors import InputError
from sedna_like.k8s.api import Api
from sedna_like.k8s.images import Images
from sedna_like.k8s.keys import Files, issue_keys
from sedna_like.k8s.manifests import manifests
from sedna_like.k8s.names import JOB_LABEL, aggregator_name, authority_name, tls_name, worker_name
from sedna_like.k8s.objects import (
    Object,
    annotation_of,
    condition_of,
    has_ended,
    is_owned,
    is_terminating,
    overlay,
)
from sedna_like.k8s.resource import API_VERSION, GROUP, KIND, FederatedJob

_DIGEST = f"{GROUP}/digest"
_GENERATION = f"{GROUP}/generation"
# The annotation on the authority's Secret that lists the sites. It is needed because the operator
# cannot list Secrets, and an external site has no Job.
_SITES = f"{GROUP}/sites"


class NameTakenError(InputError):
    """A Kubernetes object with a name that the job needs exists, but has another owner."""


def batch_jobs_of(api: Api, resource: Object) -> dict[str, Object]:
    found = api.find("Job", labelSelector=f"{JOB_LABEL}={resource['metadata']['name']}")
    return {each["metadata"]["name"]: each for each in found if is_owned(each, resource)}


def apply_children(
    api: Api, resource: Object, job: FederatedJob, images: Images, *, suspended: Container[str]
) -> set[str]:
    """Create or update the Secrets, NetworkPolicy, Service and Jobs of a FederatedLearningJob.

    The objects of removed sites are deleted. So are Kubernetes Jobs that must be replaced to match
    the spec, and the names of those Jobs are returned. Once they are gone, call this function again
    to create their replacements.
    """
    metadata = resource["metadata"]
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": metadata["uid"]}
    ownership = {"metadata": {"ownerReferences": [owner | {"controller": True}]}}

    @cache
    def current(kind: str, name: str) -> Object | None:
        found = api.get(kind, name)
        if found is not None and not is_owned(found, resource):
            raise NameTakenError(
                f"The {kind} '{name}' exists, and is not this job's. Delete it, or rename the job."
            )
        return found

    def files_of(secret: str) -> Files:
        data = (current("Secret", secret) or {}).get("data", {})
        return {name: base64.b64decode(content) for name, content in data.items()}

    removed = _removed_sites(api, resource, job, current("Secret", authority_name(job.name)))
    keys = issue_keys(job, files_of, removed)
    wanted = manifests(job, keys, images, os.environ.get("POD_NAMESPACE"))  # The chart sets it.
    # Every name is checked before anything is written.
    found = [current(each["kind"], each["metadata"]["name"]) for each in wanted]
    generation = str(metadata["generation"])
    is_rerun = _is_rerun(current("Job", aggregator_name(job.name)), generation)
    outdated = []
    for child, old in zip(wanted, found, strict=True):
        if (child["kind"], child["metadata"]["name"]) == ("Secret", authority_name(job.name)):
            sites = ",".join([*(site.name for site in job.spec.sites), *removed])
            child = overlay(child, {"metadata": {"annotations": {_SITES: sites}}})
        elif child["kind"] == "Job":
            child = _stamped(child, generation, child["metadata"]["name"] in suspended)
            if old is not None and (is_rerun or not _can_stay(old, child)):
                outdated.append(child["metadata"]["name"])
                continue
            if old is not None and has_ended(old):
                continue
        api.apply(overlay(child, ownership))
    # The aggregator goes last, because it is what tells a restarted operator of a rerun.
    for name in reversed(outdated):
        api.delete("Job", name)
    _remove_former_jobs(api, resource, wanted)
    # The Secrets of removed sites are deleted last, once their certificates have been revoked.
    for site in removed:
        api.delete("Secret", tls_name(worker_name(job.name, site)))
    return set(outdated)


def _is_rerun(aggregator: Object | None, generation: str) -> bool:
    """Return whether the FederatedLearningJob was edited after its aggregator had finished.

    The training job then runs again, so all of its Kubernetes Jobs are replaced. That includes
    those of workers that still run, since they are about to exit.
    """
    if aggregator is None or is_terminating(aggregator):
        return False
    is_edited = annotation_of(aggregator, _GENERATION) != generation
    return is_edited and condition_of(aggregator, "Complete") is not None


def _stamped(batch_job: Object, generation: str, suspend: bool) -> Object:
    digest = hashlib.sha256(json.dumps(batch_job["spec"]["template"], sort_keys=True).encode())
    annotations = {_DIGEST: digest.hexdigest()[:16], _GENERATION: generation}
    stamp = {"metadata": {"annotations": annotations}, "spec": {"suspend": suspend}}
    return overlay(batch_job, stamp)


def _can_stay(old: Object, new: Object) -> bool:
    """Return whether the existing Kubernetes Job `old` can be kept instead of replaced by `new`.

    An unfinished Job is kept if its pod template is unchanged, since Kubernetes cannot edit one. A
    finished Job is kept only if the FederatedLearningJob's spec has not been edited since.
    """
    if is_terminating(old):
        return False
    decisive = _GENERATION if has_ended(old) else _DIGEST
    return annotation_of(old, decisive) == annotation_of(new, decisive)


def _removed_sites(
    api: Api, resource: Object, job: FederatedJob, authority: Object | None
) -> list[str]:
    """Return the sites that were removed from the job's spec but still have a TLS Secret."""

    def has_key(site: str) -> bool:
        secret = api.get("Secret", tls_name(worker_name(job.name, site)), metadata_only=True)
        return secret is not None and is_owned(secret, resource)

    recorded = annotation_of(authority, _SITES).split(",") if authority else []
    return sorted(filter(has_key, set(recorded) - {site.name for site in job.spec.sites}))


def _remove_former_jobs(api: Api, resource: Object, wanted: list[Object]) -> None:
    names = {each["metadata"]["name"] for each in wanted if each["kind"] == "Job"}
    for name in batch_jobs_of(api, resource).keys() - names:
        api.delete("Job", name)
