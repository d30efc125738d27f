"""Run a model's own `train_step` or `test_step` over an epoch, without the overhead of `fit`."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from sedna_like.backend.keras.batches import KerasRows, as_tensor, given_batches, rows_in
from sedna_like.backend.keras.metrics import logged_metrics
from sedna_like.backend.keras.tracing import check_broadcasting, warn_of_unseeded_noise
from sedna_like.errors import SednaLikeError
from sedna_like.weights.layout import Array

# Python handles Ctrl-C only between calls into TensorFlow, and each call's rows are a copy.
SECONDS_PER_CALL = 0.2
BYTES_PER_CALL = 16 * 2**20


class Steps:
    """One kind of step, traced once for every batch size and length of data.

    Rows in memory go to TensorFlow many batches at a time. How many has no effect on the result.
    `around` is entered whenever the step's Python code runs.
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
        self._one = _Traced(self._one_batch, jit_compile=bool(model.jit_compile))
        self._many = _Traced(self._many_batches)
        self._is_unseeded = False
        self._batch_size = 0
        self._batches_per_call = 1

    def epoch(
        self, data: Any, batch_size: int, shuffler: np.random.Generator | None = None
    ) -> dict[str, Any]:
        """Return the metrics, with the rows as `num_samples`. `data` comes from `KerasRows.of`."""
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


class _Traced:
    """A `tf.function` whose first trace already serves any number of rows, if the step allows."""

    def __init__(self, function: Callable[..., Any], jit_compile: bool = False) -> None:
        self._trace = partial(tf.function, function, autograph=False, jit_compile=jit_compile)
        self.function = self._trace(reduce_retracing=True)
        self._takes_any_rows: bool | None = None

    def takes_any_rows(self, example: Callable[[], tuple[Any, ...]]) -> bool:
        """False for a step that needs the batch size as a number, which `fit` gives it too."""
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
