"""A job's round in its estimator."""

from pathlib import Path
from typing import Any, Literal

from sedna_like.backend import BackendBase
from sedna_like.backend.structures import mapped
from sedna_like.data.schema.encoding import stored_schema
from sedna_like.errors import InputError, blamed_on
from sedna_like.models.formats import fit_weights
from sedna_like.models.model import built
from sedna_like.settings.checks import check_name
from sedna_like.storage.checkpoints import find_round
from sedna_like.storage.locations import open_store
from sedna_like.storage.round_store import RoundStore, unless_damaged
from sedna_like.weights.layout import LOCAL, framework_difference


class StoredRound:
    """One round's weights, schema and evaluation."""

    def __init__(self, store: str | Path, job: str, round: int | Literal["best"] | None) -> None:
        check_name(job, "job")
        round_store = RoundStore(open_store(store), job)
        self._job = job
        self.manifest = find_round(round_store, round)
        self._weights = round_store.model(self.manifest)
        self.schema = stored_schema(self.manifest.schema, self.manifest.round)
        evaluation = unless_damaged(round_store.evaluation, self.manifest)
        self.metrics = evaluation.metrics if evaluation else {}

    def build(self, estimator: Any) -> BackendBase:
        """Build the estimator for the round's schema."""
        if estimator is None:
            raise InputError("A round holds only weights. Give the job's --estimator.")
        return built(estimator, self.schema)

    def backend(self, estimator: Any, rows: Any = None) -> BackendBase:
        """Build the estimator, and give it the weights. `rows` are inputs as it takes them."""
        backend = self.build(estimator)
        if rows is not None and backend.methods.predict:
            # A model that declares no input gets its weights from the first rows that it sees.
            with blamed_on("The estimator", "in predict"):
                backend.predict(mapped(lambda part: part[:1], rows))
        if LOCAL in (backend.weight_roles() or ()):
            raise InputError(
                f"The rounds of '{self._job}' lack the local tensors, which stay at each site. "
                "Use a site's --output: store it with `sedna-like models put`, and give that as "
                "--model."
            )
        try:
            stored, own = self.manifest.layout.framework, backend.methods.framework
            if problem := framework_difference(stored, own, "the estimator's model"):
                raise InputError(f"{problem[0].upper()}{problem[1:]}.")
            fit_weights(backend, self._weights.weights())
        except InputError as error:
            raise InputError(
                f"Round {self.manifest.round} of '{self._job}' does not fit the estimator. {error} "
                "Give the job's --estimator, and --data if its model declares no input."
            ) from error
        return backend
