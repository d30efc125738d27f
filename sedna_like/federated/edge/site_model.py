"""Move weights and carried state between a site's estimator and the packed form that a job uses."""

from collections.abc import Collection, Mapping

from sedna_like.backend import BackendBase
from sedna_like.backend.tensors import LocalTensors, Tensor
from sedna_like.errors import SetupError
from sedna_like.weights.layout import Array, Layout, difference
from sedna_like.weights.packing import ModelPacking, PackedModel, trim_heap


class SiteModel:
    """A built estimator's tensors, sorted into those that a job shares and those that stay here.

    Local tensors stay at the site, and so does a frozen base with `upload_frozen = False`.

    Args:
        frozen_in_job: The positions of the tensors that the job has frozen, if it has a layout.
        trims_heap: Whether to give memory back once the first global model has been set.
    """

    def __init__(
        self, backend: BackendBase, frozen_in_job: Collection[int], *, trims_heap: bool
    ) -> None:
        self._backend, self._trims_heap, methods = backend, trims_heap, backend.methods
        if frozen_in_job and (names := methods.weight_names()):
            shared = enumerate(LocalTensors(backend.weight_roles()).shared(names))
            methods.wrapper.keep_frozen({name for at, name in shared if at in frozen_in_job})
        roles = backend.weight_roles()
        with backend.scope():
            names, digests = methods.weight_names(), methods.layer_digests()
        self._local = local = LocalTensors(roles, names)
        self.roles_assumed, self.has_local_tensors = roles is None, bool(local.names)
        self.layout = Layout.of(
            local.shared(backend._tensors()),
            roles and local.shared(roles),
            methods.framework,
            names=names and local.shared(names),
            adapted=digests,
            upload_frozen=methods.upload_frozen,
        )
        self.packings = ModelPacking(self.layout)
        self.is_base_checked = True
        """Whether the frozen base has matched its digests since the estimator last trained."""

    def weights(self) -> list[Tensor]:
        """Return the tensors that the job sends and stores. They may be the estimator's own."""
        return self.layout.stored_of(self._shared())

    def packed(self) -> PackedModel:
        """Return a copy of the tensors that the job sends and stores."""
        return PackedModel.of(self.packings, self.weights())

    def carried(self) -> dict[str, Array]:
        """Return the arrays that the site keeps from one round to the next, and never uploads.

        They are the estimator's own state, such as optimiser moments, and its site-local weights.
        """
        local = self._local.local(self._backend._tensors()) if self.has_local_tensors else {}
        return self._backend.get_state() | local

    def restore(self, model: PackedModel, carried: Mapping[str, Array]) -> None:
        """Give the estimator a global `model`, and what the site has `carried` to that round."""
        if not self.is_base_checked:
            self.check_base()
        # The user's own set_weights gets copies, since it may keep them and train them in place.
        is_copied = not self._backend._live_weights()
        weights: list[Tensor] = [*(model.copy() if is_copied else model).weights()]
        if self.layout.digests:
            weights = self.layout.completed(weights, self._shared())
        self._backend.set_weights(self._local.joined(weights, carried))
        self._backend.set_state(self._local.without(carried))
        if self._trims_heap:
            self._trims_heap = False
            trim_heap()  # The estimator may have let go of the weights that it was built with.

    def check_base(self) -> None:
        """Raise `SetupError` if a frozen tensor has changed, of which no copy is kept anywhere."""
        self.is_base_checked = False
        if self.layout.digests and (label := self.layout.changed_frozen(self._shared())):
            raise SetupError(
                f"The estimator has changed the frozen {label}, which a job takes for a constant, "
                "so the change would be lost. Leave that layer trainable where the model is "
                "built. A train() of your own may freeze it for a while. Then start a new job."
            )
        self.is_base_checked = True

    def _shared(self) -> list[Tensor]:
        """Return the estimator's tensors, without those that stay local to the site."""
        weights = self._local.shared(self._backend._tensors())
        if changed := difference(weights, self.layout.tensors, "the job's model"):
            raise SetupError(f"get_weights() has changed: {changed}. Keep shapes and dtypes.")
        return weights
