"""Run a model's own `train_step` or `test_step` over an epoch, without the overhead of `fit`."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from sedna_like.backend.keras.batches import KerasRows, as_tensor, given_batches, rows_in
from sedna_like.backend.keras.metrics import logged_metrics
from sedna_like.backend.keras.variables import assign
from sedna_like.errors import SednaLikeError, SetupError
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

# Python handles Ctrl-C only between calls into TensorFlow, and each call's rows are a copy.
SECONDS_PER_CALL = 0.2
BYTES_PER_CALL = 16 * 2**20
_BROADCASTING = {"AddV2", "Equal", "Mul", "NotEqual", "RealDiv", "SquaredDifference", "Sub"}
STATEFUL_RANDOM = ("Random", "TruncatedNormal", "Multinomial")


class Steps:
    """Runs a Keras `train_step` or `test_step` over epochs of data, as a cached `tf.function`.

    For in-memory data, one TensorFlow call runs many batches, with the same result as one call per
    batch. The argument `around` is a function that returns a context manager, such as one that adds
    FedProx's term to the gradients. It is entered whenever the step is traced or run eagerly.
    """

    def __init__(
        self,
        model: Any,
        step: Callable[[Any], Any],
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._model = model
        self._step = step
        self._around = around
        self._strategy = model.distribute_strategy
        self._can_loop = not model.run_eagerly
        self._one = _Traced(self._one_batch, jit_compile=_uses_xla(model))
        self._many = _Traced(self._many_batches)
        self._is_unseeded = False
        self._batch_size = 0
        self._batches_per_call = 1

    def epoch(
        self, data: Any, batch_size: int, shuffler: np.random.Generator | None = None
    ) -> dict[str, Any]:
        """Run the Keras train or test step on every batch of `data`, and return the metrics.

        The result also has `num_samples`, the number of rows that were processed.
        """
        self._model.reset_metrics()
        if isinstance(data, KerasRows):
            # fit(shuffle=True) would repeat one order in every epoch of every round.
            order = shuffler.permutation(len(data)) if shuffler else np.arange(len(data))
            calls = self._over_rows(data, order, batch_size)
        else:
            calls = self._over_batches(given_batches(data))
        samples, logs = 0, {}
        for rows, latest in calls:
            samples, logs = samples + rows, latest
        return logged_metrics(self._model, logs) | {"num_samples": samples}

    def _over_batches(self, batches: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        for batch in batches:
            if self._model.run_eagerly:
                yield rows_in(batch), self._one_batch(tf.nest.map_structure(as_tensor, batch))
            else:
                yield rows_in(batch), self._one(batch)

    def _over_rows(
        self, data: KerasRows, order: Array, batch_size: int
    ) -> Iterator[tuple[int, Any]]:
        can_loop = self._can_loop and data.are_dense and len(order)
        if not (can_loop and self._one.takes_any_rows(lambda: (data.take(order[:1]),))):
            starts = range(0, len(order), batch_size)
            yield from self._over_batches(data.take(order[i : i + batch_size]) for i in starts)
            return
        if batch_size != self._batch_size:
            self._batch_size, self._batches_per_call = batch_size, 1
        while len(order):
            began = time.perf_counter()
            rows, order = np.split(order, [self._batches_per_call * batch_size])
            chunk = data.take(rows)
            logs = self._many(chunk, np.array(batch_size, np.int64))
            # Reading a result waits for a device that runs ahead of Python.
            logs = tf.nest.map_structure(np.asarray, logs)
            size = sum(part.nbytes for part in tf.nest.flatten(chunk))
            load = max((time.perf_counter() - began) / SECONDS_PER_CALL, size / BYTES_PER_CALL)
            self._batches_per_call = max(1, int(len(rows) / batch_size / load))
            yield len(rows), logs

    def _one_batch(self, batch: Any) -> Any:
        with self._around():
            logs = self._strategy.run(self._step, args=(batch,))
        if not tf.executing_eagerly():
            check_broadcasting(graph := tf.compat.v1.get_default_graph(), batch)
            self._is_unseeded = self._is_unseeded or warn_of_unseeded_noise(graph)
        return dict(self._strategy.experimental_local_results(logs)[0] or {})

    def _many_batches(self, chunk: Any, batch_size: Any) -> Any:
        def advance(start: Any, _: Any) -> Any:
            end = start + batch_size
            return end, step(tf.nest.map_structure(lambda part: part[start:end], chunk))

        step = self._one.function.get_concrete_function(tf.nest.map_structure(_any_rows, chunk))
        rows = tf.shape(tf.nest.flatten(chunk)[0], tf.int64)[0]
        logs = tf.nest.map_structure(lambda log: tf.zeros((), log.dtype), step.structured_outputs)
        any_shape = tf.nest.map_structure(lambda _: tf.TensorShape(None), logs)
        return tf.while_loop(
            lambda start, _: start < rows,
            advance,
            (tf.constant(0, tf.int64), logs),
            shape_invariants=(tf.TensorShape(()), any_shape),
            parallel_iterations=1,
        )[1]


def _uses_xla(model: Any) -> bool:
    """Return whether to compile a model's step with XLA, which compiles anew for each batch size.

    Keras turns XLA on wherever a GPU exists, even one that is hidden. On the CPU it only costs.
    """
    is_hidden = tf.config.list_physical_devices("GPU") and not tf.config.get_visible_devices("GPU")
    return bool(model.jit_compile) and not is_hidden


class _Traced:
    """Wraps a Keras step in a `tf.function`, traced once for all batch sizes if possible.

    If tracing with an unknown batch size fails, the step is traced again for each batch size.
    """

    def __init__(self, function: Callable[..., Any], jit_compile: bool = False) -> None:
        self._trace = partial(tf.function, function, autograph=False, jit_compile=jit_compile)
        self.function = self._trace(reduce_retracing=True)
        self._takes_any_rows: bool | None = None

    def takes_any_rows(self, example: Callable[[], tuple[Any, ...]]) -> bool:
        """Return whether the wrapped Keras step can be traced once for batches of any size.

        The first call tries such a trace, on the sample arguments that `example()` returns.
        """
        if self._takes_any_rows is None:
            arguments = tf.nest.map_structure(as_tensor, example())
            try:
                self.function.get_concrete_function(*tf.nest.map_structure(_any_rows, arguments))
                self._takes_any_rows = True
            except SednaLikeError:
                raise
            except Exception:
                # Any other fault shows again when the step is traced for the real batch.
                self.function, self._takes_any_rows = self._trace(reduce_retracing=False), False
        return self._takes_any_rows

    def __call__(self, *arguments: Any) -> Any:
        arguments = tf.nest.map_structure(as_tensor, arguments)
        self.takes_any_rows(lambda: arguments)
        return self.function(*arguments)


def _any_rows(part: Any) -> Any:
    if isinstance(part, tf.Tensor) and part.shape.rank:
        return tf.TensorSpec((None, *part.shape[1:]), part.dtype)
    return part


class ReplicatedSteps(Steps):
    """Runs a Keras `train_step` or `test_step` over epochs of data, on several devices at once.

    Each batch is split among the replicas of the model's `tf.distribute.Strategy`.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._can_loop = False
        self._replicas = self._strategy.num_replicas_in_sync
        # BatchNormalization learns NaN on a replica without rows, so a small batch repeats rows.
        self._least_rows = self._replicas if self._step == self._model.train_step else 0

    def _over_batches(self, batches: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        # Under central storage each replica adds a metric's old total again, unless that is zero.
        is_central = isinstance(self._strategy, tf.distribute.experimental.CentralStorageStrategy)
        totals: list[Array] = []
        logs = None
        for batch in batches:
            with self._strategy.scope():
                # As in fit: metrics cannot make their variables once the replicas run.
                self._model._symbolic_build(data_batch=batch)
            ((_, logs),) = super()._over_batches(iter([batch]))
            if is_central:
                added = [variable.numpy() for variable in self._model.metrics_variables]
                totals = list(map(np.add, totals, added)) if totals else added
                self._model.reset_metrics()
            yield rows_in(batch), logs
        if totals:
            assign(self._model.metrics_variables, totals)
        if logs:
            # A step's logs are those of one replica.
            yield 0, logs | self._model.get_metrics_result()

    def _one_batch(self, batch: Any) -> Any:
        count = tf.shape(tf.nest.flatten(batch)[0])[0]
        rows = tf.range(tf.maximum(count, self._least_rows)) % count

        def share(context: Any) -> Any:
            own = rows[context.replica_id_in_sync_group :: self._replicas]
            return tf.nest.map_structure(lambda part: tf.gather(part, own), batch)

        return super()._one_batch(
            self._strategy.experimental_distribute_values_from_function(share)
        )


def check_broadcasting(graph: Any, batch: Any) -> None:
    """Raise if a traced Keras step broadcasts (n,) against (n, 1) between targets and outputs.

    That would pair each row's target with every row's output. Keras aligns these shapes for its
    own losses, but not for a user's.
    """
    labels = keras.tree.flatten(batch[1:]) if isinstance(batch, tuple | list) else []
    of_labels = _computed_from(part.op for part in labels if isinstance(part, tf.Tensor))
    of_weights = _computed_from(op for op in graph.get_operations() if op.type == "ReadVariableOp")
    for op in of_labels & of_weights:
        is_where_they_meet = any(
            each.op in of_labels and each.op not in of_weights for each in op.inputs
        )
        if op.type not in _BROADCASTING or not is_where_they_meet:
            continue
        shapes = sorted((tuple(each.shape) for each in op.inputs if each.shape.rank), key=len)
        if len(shapes) == 2 and (*shapes[0], 1) == shapes[1] and set(shapes[0]) != {1}:
            raise SetupError(
                f"A custom loss, metric or step combines targets and outputs of the shapes "
                f"{shapes[0]} and {shapes[1]}, which pairs every row with every other. Give both "
                "one shape, as with y[:, None] or keras.ops.reshape(y, keras.ops.shape(outputs))."
            )


def warn_of_unseeded_noise(graph: Any) -> bool:
    """Warn and return true if a graph uses `tf.random`, which makes training irreproducible."""
    if found := any(kind.startswith(STATEFUL_RANDOM) for kind in operations_in(graph)):
        logger.warning(
            "The model draws from tf.random, whose state cannot be set, so a resumed job will not "
            "end with the same bytes. Draw from keras.random instead."
        )
    return found


def operations_in(graph: Any) -> set[str]:
    """Return the operation types in a TensorFlow graph and in the functions that it calls."""
    inner = (node for each in graph._functions.values() for node in each.cached_definition.node_def)
    return {op.type for op in graph.get_operations()} | {node.op for node in inner}


def _computed_from(sources: Iterable[Any]) -> set[Any]:
    found = set(sources)
    pending = list(found)
    while pending:
        users = {user for output in pending.pop().outputs for user in output.consumers()}
        # Gradients are reshaped to the shapes of everything, but take no values from them.
        pending += (new := {user for user in users - found if user.type != "Shape"})
        found |= new
    return found
