"""Build, train and evaluate a site's estimator on the site's own data."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import length_hint
from pathlib import Path
from typing import Any, NamedTuple

from sedna_like.backend import BackendBase
from sedna_like.backend.base import check_save_path
from sedna_like.backend.protocol import read_result
from sedna_like.backend.selection import backend_named, build_backend
from sedna_like.backend.torch.text import TextEstimator
from sedna_like.catalog.model_files import exists
from sedna_like.catalog.references import check_fine_tunes, open_from_store
from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.data.schema.encoding import missing_classes_hint, warn_if_unscaled
from sedna_like.data.source import DataSource
from sedna_like.durable import DiskFullError, is_full
from sedna_like.errors import SednaLikeError, SetupError, printable
from sedna_like.federated.edge.private import PrivateRounds, RoundState, pinned_seed
from sedna_like.federated.edge.site_data import SiteData
from sedna_like.federated.edge.site_model import SiteModel
from sedna_like.federated.edge.site_record import Code, site_record
from sedna_like.federated.edge.state import (
    SiteState,
    TrainedRound,
    UpdateKey,
    hyperparameters_digest,
    note_trained,
    was_trained_here,
)
from sedna_like.federated.queries import ColumnQuery, DescriptionQuery, Sums
from sedna_like.federated.results import Result, result_problem
from sedna_like.interrupts import contained
from sedna_like.models.formats import write_record
from sedna_like.privacy.budget import RecordLevelBudget
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import SitePolicy
from sedna_like.storage.job_record import SiteRecord
from sedna_like.storage.store import check_writable
from sedna_like.weights.codec import codec_for
from sedna_like.weights.layout import Array
from sedna_like.weights.packing import ModelPacking, PackedModel, Payload

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainRequest:
    """The inputs of one round of local training: the global model, seed and hyperparameters."""

    job_id: str
    round: int
    model: PackedModel
    seed: int
    hyperparameters: Mapping[str, Any]
    """The aggregator's hyperparameters for this round, which override the worker's own."""
    compression: str
    context: bytes = b""
    """Under secure aggregation, a SHA-256 of the job, round, global model and settings, which the
    worker computes itself. Otherwise it is empty. It is part of the cache key of the trained
    update: the model's usual digest is not cryptographic, so an aggregator could forge it to make
    the worker reuse an update that was trained from another model."""
    compression_step: float = 1.0
    last_round: int = 0
    """The number of the job's final round. DP-SGD divides the site's privacy budget among the
    rounds that remain until then."""


class Update(NamedTuple):
    """A round's metrics and new weights, ready to upload. Without samples there is no payload."""

    result: Result
    payload: Payload | None


class LocalTrainer:
    """Builds, trains and evaluates a site's estimator.

    It knows nothing of the protocol, and all its methods run on the estimator's own thread.
    """

    is_simulated = False

    def __init__(
        self,
        estimator: Any,
        settings: WorkerSettings,
        train_data: Any,
        valid_data: Any,
        hyperparameters: Mapping[str, Any],
        simulation_folder: Path | None = None,
    ) -> None:
        self._estimator = estimator
        self.code = Code()
        """The name and hash of the estimator in the form that the user gave, for the record."""
        self._settings = settings
        self._hyperparameters = hyperparameters
        self._own_digest = hyperparameters_digest(hyperparameters)
        self._output = settings.output
        self.policy = SitePolicy(settings)
        self.data = SiteData(self.policy, train_data, valid_data)
        self.description = self.data.description
        self.trains = self.data.trains
        self.budget = RecordLevelBudget(settings) if settings.epsilon and self.trains else None
        self.evaluates = valid_data is not None and self.policy.allows_evaluation
        if valid_data is not None and not self.evaluates:
            logger.warning(
                "With epsilon, this site does not evaluate, since no noise protects its validation "
                "rows. If their metrics may be seen, name metrics in `disclose`."
            )
        self.schema: Schema | None = None
        self.backend: BackendBase
        self.packings: ModelPacking
        self.roles_assumed = self.has_loaded_model = False
        self.frozen_in_job: set[int] = set()
        """The positions of the tensors that the job has frozen, if it has a layout already."""
        self._unused: set[str] = set()
        if settings.backend is not None:
            backend_named(settings.backend)
        if self._output:
            check_writable(self._output, "--output")
        self.site_state = SiteState(settings, simulation_folder)

    def answer(self, query: DescriptionQuery | ColumnQuery) -> Description | Sums:
        return self.data.answer(query)

    def record(self) -> SiteRecord:
        """Return what the job's record says of this site. The estimator must have been built."""
        own, methods, trains = self._hyperparameters, self.backend.methods, self.trains
        method = methods.train if trains else methods.evaluate
        return site_record(self.code, self._settings, self.policy, own, method, trains=trains)

    def recipe(self) -> Any:
        """Return the `estimator` that the user gave: an instance, or a class or function to call.

        The site's model is built from this value. A simulation overrides this method, so that its
        sites do not train the user's own instance.
        """
        return self._estimator

    def build(self, schema: Schema, seed: int) -> None:
        """Build the site's estimator for the job's data schema, unless that has been done."""
        if schema == self.schema:
            return
        self.data.check_form(schema)
        if self.budget:
            seed = pinned_seed(self.budget.ledger, self._settings.job, schema, seed)
        self._seed = seed
        self._train_data, self._valid_data = self.data.conformed(schema)
        data = self._train_data if self.trains else self._valid_data
        warn_if_unscaled(data, schema)
        hint = missing_classes_hint(data, schema)
        with contained(f"while it was built{hint}"):
            self.backend = backend = build_backend(
                self.recipe(), self._settings.backend, schema, seed=seed, data=data
            )
            self._model = model = SiteModel(
                backend, self.frozen_in_job, trims_heap=not self.is_simulated
            )
            with backend.scope():
                self._adapted_layers = backend.methods.adapted_layers()
                self._was_trained = (
                    was_trained_here(backend.estimator)
                    or getattr(backend.estimator, "_has_learnt", False)
                    or backend.methods.wrapper.shows_training()
                )
            self.packings = model.packings
            self.has_loaded_model = backend.has_load
            self._came_trained = self.has_loaded_model or self._was_trained
            self.site_state.start_from(model.carried())
            self._check_taken(self._hyperparameters, refuse=True)
            if self.budget:
                start = model.packed(), model.carried()
                self._private = PrivateRounds(
                    self.budget, backend, self.data, self._train_data, schema, self._hyperparameters
                )
                model.restore(*start)
        if hint and any(0 in tensor.shape for tensor in model.layout.tensors):
            logger.warning("The model has an empty tensor. It was built%s.", hint)
        if self._output:
            check_save_path(self.backend, self._output)
        self.schema, self.roles_assumed = schema, model.roles_assumed

    def prepare(self, schema: Schema, seed: int, required: Sequence[str]) -> None:
        self.build(schema, seed)
        self.site_state.check_writable()
        adapted = self._adapted_layers
        hides_statistics = self._is_protected and "statistics" not in self._settings.disclose
        if adapted and hides_statistics:
            raise SetupError(
                f"The layer '{printable(adapted[0])}' was adapted to data, and neither masks "
                "nor epsilon would hide what it has learnt. Pass it constants that all sites have "
                "agreed on, or declare the scaling in the job's --schema. If the data may be "
                "seen, as with a public model, name statistics in `disclose`."
            )
        if self.packings.layout.digests and self._came_trained and hides_statistics:
            raise SetupError(
                "This site's model was loaded or trained before the job, so its frozen tensors may "
                "have learnt from the site's rows, and their digests leave without masks or noise. "
                "Load the pretrained weights in build(). If they may be seen, as with a public "
                "model, name statistics in `disclose`."
            )
        if not self.trains:
            self.check_evaluates_untrained()
        for name in required if self.trains else ():
            if not self.backend.methods.train.takes(name):
                raise SetupError(
                    f"The job's strategy depends on the hyperparameter {printable(name)}, which "
                    f"{type(self.backend.estimator).__name__}.train() does not name. Add it and "
                    "honour it, or give the aggregator another --strategy."
                )

    def check_mixed_rounds(self) -> None:
        """Raise `SetupError` if the estimator needs each round to combine only its own updates."""
        if self.trains and isinstance(self.backend.estimator, TextEstimator):
            raise SetupError(
                "This estimator trains LoRA's two factors in turn, so that the sites' mean is "
                "exact. The job would move a factor while it rests, by late updates or by "
                "momentum. Leave out buffer_size, and use a strategy without state, such as fedavg."
            )

    def check_evaluates_untrained(self) -> None:
        """Raise `SetupError` unless the estimator can evaluate the job's model without training."""
        if not self.backend.methods.evaluate:
            raise SetupError(f"{self.backend.methods.evaluate.missing}. Define it.")
        if self._model.has_local_tensors and not self.has_loaded_model:
            raise SetupError(
                "The model has local tensors, which this site does not train, so its score would "
                "mean nothing. Load them with fine_tune_from, or have a site that trains evaluate."
            )

    def _check_trains(self) -> None:
        if not self.trains:
            raise SetupError(
                "The aggregator asks for weights, but this site has told it that it only "
                "evaluates. Tell the job's owner."
            )

    def enter(self, job_id: str, state_round: int, spent_epsilon: float) -> None:
        """Load the site's saved state for a job, and raise if its state or privacy ledger was lost.

        `state_round` and `spent_epsilon` are what the aggregator has on record for this site.
        """
        self.site_state.load(job_id, state_round)
        if self.budget:
            self.budget.check_spent(spent_epsilon)

    def check_start(self, digests: tuple[str, str]) -> None:
        """Raise `SetupError` if the job did not start from the site's `fine_tune_from` model.

        `fine_tune_from` is an optional setting that names a saved model to start from. `digests`
        are the hashes of the job's initial weights.
        """
        if self.backend.settings.fine_tune_from and not self._loads_local_tensors():
            with contained("in get_weights"):
                own = self._model.packed()
            if (own.changing.digest, own.frozen.digest) != digests:
                raise SetupError(
                    "The job has started from other weights than this site's fine_tune_from, which "
                    "would be ignored. Leave it out, or start a new job with that model as the "
                    "aggregator's initial_model."
                )

    def own_frozen(self) -> Payload | None:
        """Return the estimator's frozen tensors, which need no download if they are the job's."""
        if self._must_hide_weights:  # Not downloading them would confirm a guess at them.
            return None
        with contained("in get_weights"):
            return self.packings.frozen.pack(self._model.weights())

    def _loads_local_tensors(self) -> bool:
        """Return whether `fine_tune_from` supplies the tensors that stay at this site.

        It is then of use whatever the job has started from. A job's round holds no such tensors.
        """
        if not self._model.has_local_tensors:
            return False
        stored = open_from_store(self.backend._source())
        return not (stored and stored.checkpoint)

    def initial_weights(self) -> Update:
        """Return the untrained estimator's weights, which the aggregator wants as round 0."""
        assert self.schema is not None
        self._check_trains()
        if self._must_hide_weights:
            raise SetupError(
                "This site's model was loaded or trained before the job, so it may have learnt "
                "from the site's rows, and a starting model leaves without masks or noise. Give "
                "the aggregator initial_model, or give this worker an untrained estimator."
            )
        if self.backend.settings.fine_tune_from:
            check_fine_tunes(self.backend._source(), self.schema)
        with contained("in get_weights"):
            return Update(Result(0, {}), self.packings.whole.pack(self._model.weights()))

    def evaluate(self, model: PackedModel, round: int) -> Result:
        """Evaluate a global model on the site's validation data, or refuse if it does not evaluate.

        With `epsilon`, an error of the estimator's `evaluate` is only logged, and the result has no
        metrics. The aggregator could otherwise choose weights for which one particular row raises.
        """
        if not self.evaluates:
            raise SetupError(
                "The aggregator asks for an evaluation, but this site has told it that it does not "
                "evaluate. Tell the job's owner."
            )
        self.site_state.free_update(round)
        with contained("in evaluate"):
            self._model.restore(model, self.site_state.carried_at(round))
        try:
            with contained("in evaluate"):
                returned = self.backend.evaluate(self._valid_data, **self._hyperparameters)
                result = _result_of(self.backend, returned, self._valid_data, "evaluate")
        except SednaLikeError as error:
            if not self._settings.epsilon:
                raise
            logger.error("Round %d has no metrics: %s", round, error, exc_info=error.__cause__)
            result = Result(0, {})
        return self.data.reported(result, is_evaluation=True)

    def train(self, request: TrainRequest) -> Update:
        """Train one round on the site's data, and return the update, encoded for upload.

        If the last call had the same round, model and hyperparameters, its cached result is used.
        """
        self._check_trains()
        accepted = self.policy.overriding(
            self._hyperparameters, request.hyperparameters, is_masked=bool(request.context)
        )
        request = replace(request, hyperparameters=accepted)
        base = request.model.changing
        inputs = {"own": self._own_digest, "seed": request.seed}
        inputs["sent"] = hyperparameters_digest(request.hyperparameters)
        if request.context:
            inputs["context"] = request.context.hex()
        key = UpdateKey(request.job_id, request.round, base.digest, hyperparameters_digest(inputs))
        trained = self.site_state.recall(key) or self._train(key, request)
        self.site_state.save()
        if trained.update is None:
            return Update(trained.result, None)
        codec = codec_for(request.compression, self.packings.changing, request.compression_step)
        return Update(trained.result, codec.encode(trained.update, base.data, request.seed))

    def finish(self, model: PackedModel, round: int) -> None:
        has_untrained_tensors = self._model.has_local_tensors and not self.has_loaded_model
        if (
            self._output
            and has_untrained_tensors
            and exists(self.backend._target(self._output, None))
        ):
            self.site_state.check_trained(self._output)
        self.site_state.free_update(round)
        with contained("while it took the final model"):
            self._model.is_base_checked = False
            self._model.restore(model, self.site_state.carried_at(round))
            if self._output:
                self._save(self._output)

    def _save(self, output: str | Path) -> None:
        assert self.schema is not None
        try:
            write_record(self.backend.save(output), self.backend.estimator, self.schema, self._seed)
        except Exception as error:
            if not is_full(error):
                raise
            raise DiskFullError(
                f"Cannot save the final model as {output}: the disk is full. Make room for it."
            ) from error
        logger.info("Saved the final model as %s.", output)

    def _train(self, key: UpdateKey, request: TrainRequest) -> TrainedRound:
        sent = request.hyperparameters
        offered = {"seed": request.seed, **self._hyperparameters, **sent, "round_number": key.round}
        before = self.site_state.carried_at(key.round - 1)
        self._was_trained = True
        with contained("in train"):
            note_trained(self.backend.estimator)
            self._check_taken(sent, refuse=self.is_simulated)
            if self.budget:
                result = self._fit_privately(request, before, offered)
            else:
                # The state is restored in every round, since one that failed may have changed it.
                self._model.restore(request.model, before)
                result = self._fit(offered)
            self._model.check_base()
            update = self.packings.changing.pack(self._model.weights()) if result.samples else None
            trained = TrainedRound(key, result, update, self._model.carried(), before)
        self.site_state.keep(trained, self.packings.changing)
        return trained

    def _fit(self, hyperparameters: Mapping[str, Any]) -> Result:
        self._model.is_base_checked = False
        # Metrics of too few validation rows must not leave among those of the training rows.
        valid_data = self._valid_data if self.data.may_show_to_train(self._valid_data) else None
        returned = self.backend.train(self._train_data, valid_data, **hyperparameters)
        result = _result_of(self.backend, returned, self._train_data, "train", valid_data)
        return self.data.reported(result)

    def _fit_privately(
        self, request: TrainRequest, before: dict[str, Array], hyperparameters: Mapping[str, Any]
    ) -> Result:
        model, digests = request.model, self.packings.layout.digests.values()
        return self._private.train(
            hyperparameters,
            rounds=max(1, request.last_round - request.round + 1),
            start=RoundState([model.changing.data, model.frozen.data, *digests], before),
            restore=lambda: self._model.restore(model, before),
            trained=lambda: RoundState(
                [self.packings.changing.pack(self._model.weights()).data], self._model.carried()
            ),
        )

    @property
    def _is_protected(self) -> bool:
        return self.site_state.is_masked or self.budget is not None

    @property
    def _must_hide_weights(self) -> bool:
        """Whether masks or noise protect the site, and its model may have learnt from its rows."""
        return self._is_protected and (self._came_trained or self._was_trained)

    def _check_taken(self, hyperparameters: Mapping[str, Any], *, refuse: bool) -> None:
        """Check that the estimator's `train` method accepts each of the `hyperparameters`.

        For one that it does not accept, raise `SetupError` if `refuse` is true, or else warn once.
        Outside a simulation, hyperparameters from the aggregator only get the warning, since they
        may be meant for other sites' estimators.
        """
        methods = self.backend.methods
        # A site that only evaluates needs no `train`.
        can_tell = hyperparameters and (self.trains or methods.train)
        unused = set(methods.unused(hyperparameters) if can_tell else ())
        names = printable(", ".join(sorted(unused)))
        if unused and refuse:
            raise SetupError(
                f"{type(self.backend.estimator).__name__}.train() does not take {names}. Check the "
                "spelling, leave it out, or add the parameter."
            )
        if unused - self._unused:
            self._unused |= unused
            logger.warning("The estimator takes no %s, so it has no effect.", names)


def _result_of(
    backend: BackendBase, returned: Any, data: Any, method: str, valid_data: Any = None
) -> Result:
    rows = len(data) if isinstance(data, DataSource) else None
    metrics, statistics = read_result(
        returned, method, backend, *map(length_hint, (data, valid_data))
    )
    samples = metrics.pop("num_samples", rows)
    if samples is None:
        raise SetupError(
            f"The sample count of a {type(data).__name__} is unknown. Return it from {method}() "
            "as num_samples, or pass the data as an (x, y) pair."
        )
    if samples != int(samples):
        raise SetupError(f"{method}() returned a fraction as num_samples. Return a whole number.")
    if problem := result_problem(int(samples), metrics):
        raise SetupError(f"The result of {method}() cannot be used: {problem}.")
    return Result(int(samples), metrics, statistics)
