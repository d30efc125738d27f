"""`TextClassifier` and `LanguageModel`, which fine-tune a pretrained transformer with LoRA.

LoRA (Hu et al., arXiv 2106.09685) learns each layer's change as a product BA of two thin matrices.
The product of the sites' mean B and mean A is not the mean of their products. A job therefore
trains B in odd rounds and A in even ones, as RoLoRA does (Chen et al., arXiv 2409.02346). The other
factor is then the same at every site, and the plain mean is exact.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sedna_like import metrics
from sedna_like.backend.estimator import Hyperparameters
from sedna_like.backend.torch.estimator import TorchEstimator
from sedna_like.data import DataSource, Schema
from sedna_like.data.names import listed
from sedna_like.data.schema.encoding import conform
from sedna_like.data.source import as_source, text_labels, without_sample_weights
from sedna_like.errors import SetupError
from sedna_like.loading import import_extra
from sedna_like.metrics.statistics import Metric
from sedna_like.privacy.dpsgd import DpSgd, PrivateTraining
from sedna_like.settings.checks import check_count
from sedna_like.weights.layout import Array

PADDING_LABEL = -100
Tokens = dict[str, list[int]]
"""One sequence as the tokenizer gives it: its `input_ids`, and whatever else the model takes."""


class TextEstimator(TorchEstimator):
    """What `TextClassifier` and `LanguageModel` have in common: the base, LoRA and its schedule."""

    pretrained: str | Path = ""
    """The base model: its name on Hugging Face, or a folder that `save_pretrained` has written.
    Each site loads it itself. Its weights must be safetensors, and none of its code is run."""

    rank = 8
    """The rank of the change that LoRA learns for each linear layer."""

    max_tokens = 256
    """The most tokens in one sequence, or the base's own limit if that is lower."""

    upload_frozen = False

    _task: str
    """peft's name for the kind of model."""

    def build(self) -> Any:
        """Return the base with LoRA on all its linear layers, as a `peft.PeftModel`."""
        check_count(self.rank, "rank", 1, 4096)
        return _adapters().with_lora(self._base(), self.rank, self._task)

    @cached_property
    def tokenizer(self) -> Any:
        """The base's tokenizer, which pads on the right."""
        return _adapters().load_tokenizer(self._location)

    @property
    def _location(self) -> str:
        if not (self.pretrained and isinstance(self.pretrained, str | Path)):
            raise SetupError(
                f"{type(self).__name__}.pretrained is {self.pretrained!r}. Set it in your subclass "
                "to a model's name on Hugging Face, or to its folder."
            )
        folder = Path(self.pretrained).expanduser()
        if not folder.is_dir() and str(self.pretrained).startswith(("/", ".", "~")):
            raise SetupError(
                "The folder of the pretrained model is not on this machine. Copy it here, or give "
                "an estimator whose `pretrained` says where it is.",
                private=f"The folder is {listed([str(folder)])}.",
            )
        return str(folder.absolute() if folder.is_dir() else self.pretrained)

    @property
    def _length(self) -> int:
        check_count(self.max_tokens, "max_tokens", 4, 2**20)
        positions = getattr(self.model.config, "max_position_embeddings", None) or self.max_tokens
        return int(min(self.max_tokens, positions, self.tokenizer.model_max_length))

    def _is_whole_in_adapter(self) -> bool:
        """Return whether the adapter's folder is enough to predict as this estimator does."""
        names = ("build", "tokenizer", "predict", "save", "load")
        return all(getattr(type(self), name) is getattr(TextEstimator, name) for name in names)

    def _base(self) -> Any:
        raise NotImplementedError

    def _tokens(self, texts: Array, *, whole: bool) -> list[Tokens]:
        """Tokenize rows of text. Only with `whole` may a long row give several sequences."""
        raise NotImplementedError

    def _targets(self, source: DataSource) -> list[Array]:
        """Return the labels and any sample weights of each row of `source`."""
        return []

    def _batch(self, inputs: dict[str, Array], *targets: Array) -> tuple[Any, ...]:
        return inputs, *targets

    def _answers(self, logits: Any, inputs: Mapping[str, Any]) -> Any:
        """Return what `predict` gives for a batch."""
        raise NotImplementedError

    def _resting(self, round_number: int) -> list[Any]:
        """Return the factors that this round leaves as they are. B starts at 0, so it is first."""
        factor = "lora_A" if round_number % 2 else "lora_B"
        names = (factor, factor.replace("_", "_embedding_"))
        parameters = self.model.named_parameters()
        return [p for key, p in parameters if p.requires_grad and {*key.split(".")} & {*names}]

    @contextmanager
    def _in_round(self, round_number: int) -> Iterator[None]:
        if self.keep_optimizer:
            _ = self._kept_optimizer  # It must be built while both factors are trainable.
        resting = [(each, each.detach().clone()) for each in self._resting(round_number)]
        for factor, _ in resting:
            factor.requires_grad_(False)
        try:
            yield
        finally:
            for factor, _ in resting:
                factor.requires_grad_(True)
        if not all(factor.detach().equal(before) for factor, before in resting):
            raise SetupError(
                "Training has changed the LoRA factor that rests in this round, so the sites' mean "
                "would not be exact. Change only the parameters that have requires_grad."
            )

    def _build_for(self, data: Any, seed: int = 0) -> None:
        if data is not None and type(self).train is TorchEstimator.train:
            self._rows(data)

    def _rows(self, data: Any) -> tuple[Array, list[Array]]:
        """Return the texts of labelled `data`, and its targets with any sample weights."""
        source = without_sample_weights(data)
        weights = [np.asarray(data[2], np.float32)] if source is not data else []
        if not isinstance(source := as_source(source), DataSource):
            source = DataSource(self._texts(source))
        texts, targets = self._texts(source), self._targets(source)
        if weights and not targets:
            raise SetupError("A language model takes no sample weights. Give only the texts.")
        return texts, targets + weights

    def _texts(self, data: Any) -> Array:
        """Return the strings of `data` as an array, with an axis for the rows and the columns."""
        if isinstance(data, DataSource) and data.text and data.columns:
            raise SetupError(
                f"{type(self).__name__} reads only text, but the data also has the columns "
                f"{listed(data.columns)}. Leave them out with `ignore`."
            )
        given = data.x if isinstance(data, DataSource) else data
        texts = np.array([given] if isinstance(given, str) else given, object)
        if texts.ndim not in (1, 2) or not all(isinstance(each, str) for each in texts.flat):
            raise SetupError(
                f"{type(self).__name__} reads text, but its inputs are not all strings. Name their "
                "column with `text` (--text), or give a list of strings."
            )
        texts = texts[:, None] if texts.ndim == 1 else texts
        if not 1 <= texts.shape[1] <= (most := 2 if self._task == "SEQ_CLS" else 1):
            raise SetupError(
                f"The data has {texts.shape[1]} columns of text, but {type(self).__name__} reads "
                f"at most {most}. Name fewer in `text`, or join them into one."
            )
        return texts

    def _padded(self, sequences: Sequence[Tokens], length: int = 0) -> dict[str, Array]:
        """Pad sequences to `length`, or else to the longest, and add their attention mask."""
        lengths = np.array([len(each["input_ids"]) for each in sequences], int)
        mask = np.arange(length or lengths.max()) < lengths[:, None]
        inputs = {"attention_mask": mask.astype(np.int64)}
        # Not from the rows, since under DP-SGD the form must not show whether there are any.
        for name in self._tokens(np.array([["a"]], object), whole=False)[0].keys() - inputs.keys():
            padding = self.tokenizer.pad_token_id if name == "input_ids" else 0
            inputs[name] = np.full(mask.shape, padding, np.int64)
            inputs[name][mask] = [token for each in sequences for token in each[name]]
        return dict(sorted(inputs.items()))

    def _batches(self, data: Any, size: int, *, shuffle: bool = False) -> tuple[Any, int]:
        """Return the batches of `data`, each padded to its longest row, and the number of rows."""
        texts, targets = self._rows(data)
        sequences = self._tokens(texts, whole=True) if len(texts) else []

        def take(rows: Array) -> tuple[Any, ...]:
            inputs = self._padded([sequences[row] for row in rows])
            return self._batch(inputs, *(part[rows] for part in targets))

        lengths = [len(each["input_ids"]) for each in sequences]
        return _adapters().BatchesByLength(lengths, take, size, shuffle), len(texts)

    def _train(self, data: Any, hyperparameters: Hyperparameters) -> dict[str, Any]:
        size, shuffle = hyperparameters.batch_size, hyperparameters.shuffle
        batches, rows = self._batches(data, size, shuffle=shuffle)
        return self._reported(super()._train(batches, hyperparameters), rows)

    def _evaluate(self, data: Any, batch_size: int) -> dict[str, Any]:
        batches, rows = self._batches(data, batch_size)
        return self._reported(super()._evaluate(batches, batch_size), rows)

    def _reported(self, result: dict[str, Any], rows: int) -> dict[str, Any]:
        return result

    def _private_training(self, data: Any) -> PrivateTraining:
        # One length for all, so that no shape depends on what a row says.
        texts, targets = self._rows(data)
        sequences = self._tokens(texts, whole=False) if len(texts) else []
        rows = self._batch(self._padded(sequences, self._length), *targets)
        by_parity = []
        for round_number in (2, 1):
            with self._in_round(round_number):
                by_parity.append(super()._private_training(rows))
        return _AlternatingPrivately(self, by_parity)

    @cached_property
    def _wrapper(self) -> Any:
        wrapper = self._wrapped_in(_adapters().AdapterWrapper)
        if wrapper.collate:
            raise SetupError(
                f"{type(self).__name__} makes its own batches, so collate() would never be called. "
                "Leave it out, or derive the estimator from TorchEstimator."
            )
        return wrapper


class _AlternatingPrivately:
    """DP-SGD of one factor in each round. The other is neither clipped nor given any noise."""

    def __init__(self, estimator: TextEstimator, by_parity: list[PrivateTraining]) -> None:
        self._estimator, self._by_parity = estimator, by_parity
        self.rows = by_parity[0].rows

    def content(self) -> Iterator[Array]:
        yield from self._by_parity[0].content()

    def train(self, steps: DpSgd, hyperparameters: Mapping[str, Any]) -> None:
        round_number = hyperparameters["round_number"]
        with self._estimator._in_round(round_number):
            self._by_parity[round_number % 2].train(steps, hyperparameters)


class TextClassifier(TextEstimator):
    """Fine-tunes a pretrained model to give each text, or each pair of texts, one of the classes.

    A subclass needs only to set `pretrained`. LoRA's factors and a new head are trained, and only
    they travel. A text is cut off after `max_tokens`. The metrics are `loss`, `accuracy` and the
    macro `f1`, and `predict` gives each class's probability.
    """

    _task = "SEQ_CLS"

    def loss(self, output: Any, target: Any) -> Any:
        """Return each row's cross-entropy, from `output.logits` and the class numbers."""
        import torch

        return torch.nn.functional.cross_entropy(output.logits, target, reduction="none")

    def metrics(self, output: Any, target: Any) -> Mapping[str, float]:
        """Return the accuracy and the macro F1, from `output.logits` and the class numbers."""
        labels, scores = target.numpy(), output.logits.softmax(-1).numpy()
        f1 = metrics.f_score(labels, scores)
        return {"accuracy": metrics.accuracy(labels, scores), "f1": f1}

    def _base(self) -> Any:
        if len(self.schema.classes) < 2:
            raise SetupError(
                f"{type(self).__name__} needs two classes or more, but the job has "
                f"{len(self.schema.classes)}. Name the labels' column with `label`, and in "
                "`categories` too if it holds numbers, or give the aggregator --classes. Outside "
                "a job, first set estimator.schema = Schema(classes=...)."
            )
        padding = self.tokenizer.pad_token_id
        return _adapters().load_classifier(self._location, self.schema.classes, padding)

    def _tokens(self, texts: Array, *, whole: bool) -> list[Tokens]:
        encoded = self.tokenizer(*texts.T.tolist(), truncation=True, max_length=self._length)
        rows = [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]
        # A tokenizer without special tokens gives nothing for an empty text.
        blank = {name: [0] for name in encoded} | {"input_ids": [self.tokenizer.pad_token_id]}
        return [row if row["input_ids"] else blank for row in rows]

    def _targets(self, source: DataSource) -> list[Array]:
        classes = self.schema.classes
        labels = conform(source, Schema(classes=classes)).y if text_labels(source.y) else source.y
        numbers = np.asarray(labels)
        if numbers.shape != (len(source),) or not np.isin(numbers, range(len(classes))).all():
            raise SetupError(
                f"{type(self).__name__} needs one of the classes as each row's label. Name their "
                "column with `label` (--label), or give the pair (texts, labels)."
            )
        return [numbers.astype(np.int64)]

    def _answers(self, logits: Any, inputs: Mapping[str, Any]) -> Any:
        return logits.softmax(-1)


class LanguageModel(TextEstimator):
    """Fine-tunes a pretrained causal language model, such as GPT-2, to predict each next token.

    A subclass needs only to set `pretrained`, and the data needs no labels. A text of more than
    `max_tokens` is read in several pieces, except with `epsilon`, where it is cut off. The metrics
    `loss` and `perplexity` are pooled by token. `predict` gives each text's mean loss, over its
    first `max_tokens`. To write text, call `model.generate`.
    """

    _task = "CAUSAL_LM"

    def loss(self, output: Any, target: Any) -> Any:
        """Return the mean cross-entropy of the tokens in `target`, where -100 stands for none."""
        import torch

        return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())

    def metrics(self, output: Any, target: Any) -> Mapping[str, float]:
        """Return further metrics, from `output.logits` and the next tokens. By default, none."""
        return {}

    def _base(self) -> Any:
        return _adapters().load_language_model(self._location)

    def _tokens(self, texts: Array, *, whole: bool) -> list[Tokens]:
        tokenizer, length, sequences = self.tokenizer, self._length, []
        if (end := tokenizer.eos_token_id) is None:
            raise SetupError("The tokenizer has no token that ends a text. Give another base.")
        first = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        for own in tokenizer(
            texts[:, 0].tolist(), add_special_tokens=False, verbose=False
        ).input_ids:
            ids = [first, *own, end]
            # Pieces overlap by one token, so that each token is predicted exactly once.
            starts = range(0, len(ids) - 1 if whole else 1, length - 1)
            sequences += [{"input_ids": ids[start : start + length]} for start in starts]
        return sequences

    def _batch(self, inputs: dict[str, Array], *targets: Array) -> tuple[Any, ...]:
        following = np.full_like(inputs["input_ids"], PADDING_LABEL)
        is_token = inputs["attention_mask"][:, 1:] == 1
        following[:, :-1][is_token] = inputs["input_ids"][:, 1:][is_token]
        return inputs, following

    def _answers(self, logits: Any, inputs: Mapping[str, Any]) -> Any:
        following = logits.new_tensor(self._batch(dict(inputs))[1], dtype=int)
        is_token = following != PADDING_LABEL
        chosen = logits.gather(2, following.clamp(min=0)[..., None])[..., 0]
        return ((logits.logsumexp(2) - chosen) * is_token).sum(1, True) / is_token.sum(1, True)

    def _reported(self, result: dict[str, Any], rows: int) -> dict[str, Any]:
        # A site's min_count is about texts, and not about their pieces.
        for name, value in result.items():
            if isinstance(value, Metric):
                result[name] = Metric.of(msgspec.structs.replace(value.statistics, rows=rows))
        if isinstance(loss := result.get("loss"), Metric):
            sums = msgspec.structs.replace(loss.statistics, formula="exp_mean")
            result["perplexity"] = Metric.of(sums)
        return result | {"num_samples": rows}


def estimator_of_adapter(folder: Path, schema: Schema) -> type:
    """Return an estimator class into which the adapter in `folder` can be loaded."""
    config, record = _adapters().read_settings(folder)
    kinds = {kind._task: kind for kind in (TextClassifier, LanguageModel)}
    if record is None or config.task_type not in kinds:
        raise SetupError("This adapter was not written by a job. Give its estimator too.")
    if record.classes and not schema.classes:
        raise SetupError(
            "The adapter has lost its record, which is named as its folder with .json added. Copy "
            "that beside it, or store it with ModelStore.put(name, folder, schema=...)."
        )
    settings = {"pretrained": config.base_model_name_or_path, "rank": config.r}
    kind = kinds[config.task_type]
    return type(kind.__name__, (kind,), settings | {"max_tokens": record.max_tokens})


def _adapters() -> Any:
    """Import the module that uses transformers and peft, which takes several seconds."""
    import_extra("peft", "text")
    from sedna_like.backend.torch import adapters

    return adapters
