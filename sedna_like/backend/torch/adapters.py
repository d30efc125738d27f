"""Load a pretrained transformer, add LoRA to it, and read and write the adapter as peft does."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import peft
import safetensors.torch
import torch
import transformers
import xxhash

from sedna_like.backend.estimator import PREDICTION_BATCH_SIZE, check_batch_size
from sedna_like.backend.protocol import PreprocessingLayer
from sedna_like.backend.tensors import MisfitError
from sedna_like.backend.torch.batches import as_array, on_cpu
from sedna_like.backend.torch.epochs import Batch
from sedna_like.backend.torch.weights import weights_of
from sedna_like.backend.torch.wrapper import TorchWrapper, digest_of
from sedna_like.catalog.model_files import ADAPTER_CONFIG
from sedna_like.data.names import listed
from sedna_like.errors import SetupError, cause_of
from sedna_like.storage.records import version_of
from sedna_like.weights.layout import TOKENIZER, Array

_WEIGHTS, _RECORD = "adapter_model.safetensors", "sedna_like.json"
_BATCHES_SORTED_TOGETHER = 16
_SAMPLE_TEXT = "It's 3,141.5 °C:  Naïve CAFÉ-Owners\tdon't\npre-heat ﬁve Öfen, 你好 мир!"


def load_tokenizer(location: str) -> Any:
    """Load a base's tokenizer. One that has no padding, as GPT-2's, pads with its last token."""
    with _loading(location):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location, trust_remote_code=False, padding_side="right"
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # Without its files, transformers makes a tokenizer for which every word is unknown.
    if tokenizer.pad_token is None or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise SetupError(
            "The pretrained model has no tokenizer that can pad a batch. Save one into its folder, "
            "with tokenizer.save_pretrained(folder)."
        )
    return tokenizer


def load_classifier(location: str, classes: Sequence[str], padding: int) -> tuple[Any, list[str]]:
    """Load a base with a head for `classes`. Return it, and the names of the head's modules."""
    model, new = _load(
        transformers.AutoModelForSequenceClassification,
        location,
        id2label=dict(enumerate(classes)),
        label2id={name: number for number, name in enumerate(classes)},
        ignore_mismatched_sizes=True,
    )
    model.config.pad_token_id = padding
    parts = (name for name, part in model.named_children() if part is not model.base_model)
    head = [name for name in parts if [*model.get_submodule(name).parameters()]]
    # A model that was saved after masked-word training has no pooler, which is then new too.
    head += ["pooler"] * any(".pooler." in key for key in new)
    _check_complete([key for key in new if not {*key.split(".")} & {*head}])
    return model, head


def load_language_model(location: str) -> tuple[Any, list[str]]:
    """Load a causal language model. Return it, and an empty list, since it needs no new head."""
    model, new = _load(transformers.AutoModelForCausalLM, location)
    with torch.no_grad():
        one, other = (model(torch.tensor([[1, last]])).logits[0, 0] for last in (2, 3))
    if not one.allclose(other, rtol=1e-5, atol=1e-6):
        raise SetupError(
            "The pretrained model sees the tokens that it is to predict, as BERT does, so its loss "
            "would mean nothing. Give a causal language model, such as GPT-2."
        )
    _check_complete(new)
    return model, []


def _load(kind: Any, location: str, **options: Any) -> tuple[Any, list[str]]:
    """Load a model, and return it with the keys of the tensors that its files do not hold."""
    with _loading(location):
        model, report = kind.from_pretrained(
            location,
            trust_remote_code=False,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    model.config.use_cache = False
    return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})


def _check_complete(missing: Sequence[str]) -> None:
    if missing:
        raise SetupError(
            f"The pretrained model lacks the weights {listed(missing)}, which would stay random. "
            "Give a complete model of this kind."
        )


@contextmanager
def _loading(location: str) -> Iterator[None]:
    """Explain why a base cannot be loaded, and silence transformers' report on the new head."""
    if Path(location, ADAPTER_CONFIG).exists():
        raise SetupError(
            "`pretrained` is an adapter, and no base. Set it to the adapter's base, and give the "
            "adapter as fine_tune_from."
        )
    logs = transformers.logging
    verbosity, shows_progress = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise SetupError(
            "Cannot load the pretrained model. Set `pretrained` to a name on Hugging Face that "
            "this machine can download, or to a folder. The model needs safetensors weights and a "
            "tokenizer, and must run without code of its own. A standing site downloads nothing, "
            "so there, first run `hf download NAME`.",
            private=f"For {listed([location])}, the cause: {cause_of(error)}.",
        ) from error
    finally:
        logs.set_verbosity(verbosity)
        if shows_progress:
            logs.enable_progress_bar()


def with_lora(base: tuple[Any, list[str]], rank: int, task: str) -> Any:
    """Add LoRA to each linear layer of a loaded base, and make its head trainable as a whole."""
    config = peft.LoraConfig(
        task_type=task,
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        modules_to_save=base[1] or None,
    )
    with warnings.catch_warnings(action="ignore"):  # that GPT-2's layers are stored transposed
        model = peft.get_peft_model(base[0], config)
    # peft keeps an unused, frozen copy of the head, which would make the base's digest random.
    for key, parameter in model.named_parameters():
        if ".original_module." in key:
            parameter.data = torch.zeros_like(parameter)
    return model


class BatchesByLength:
    """Batches of sequences that have similar lengths, so that little work is spent on padding.

    Args:
        take: A function that makes a batch of the sequences at some indices.
        shuffle: Whether each pass draws other batches, in another order.
    """

    def __init__(
        self, lengths: Sequence[int], take: Callable[[Array], Any], size: int, shuffle: bool
    ) -> None:
        self._lengths, self._take, self._size = np.array(lengths, int), take, size
        self._shuffle = shuffle

    def __iter__(self) -> Iterator[Batch]:
        return (Batch(self._take(rows), len(rows)) for rows in self.indices())

    def indices(self) -> list[Array]:
        """Return the indices of each batch's sequences, for one pass."""
        count, size = len(self._lengths), self._size
        order = torch.randperm(count).numpy() if self._shuffle else np.arange(count)
        stretch = np.arange(count) // (size * _BATCHES_SORTED_TOGETHER)
        order = order[np.lexsort((self._lengths[order], stretch))]
        batches = [order[start : start + size] for start in range(0, count, size)]
        return [batches[i] for i in torch.randperm(len(batches))] if self._shuffle else batches


class _Record(msgspec.Struct):
    """What an adapter's folder holds beside peft's own files, so that it predicts as it did."""

    base_digest: str
    tokenizer_digest: str
    max_tokens: int
    classes: tuple[str, ...]
    format_version: int = 1


class _Config(msgspec.Struct):
    """The entries of peft's adapter_config.json that decide what the adapter's tensors mean."""

    base_model_name_or_path: str
    task_type: str
    r: int
    lora_alpha: float
    use_rslora: bool = False
    alpha_pattern: dict[str, float] = {}


def read_settings(folder: Path) -> tuple[_Config, _Record | None]:
    """Read an adapter's configuration, and its record, which only sedna_like writes."""
    try:
        config = msgspec.json.decode((folder / ADAPTER_CONFIG).read_bytes(), type=_Config)
        path = folder / _RECORD
        if not path.exists():
            return config, None
        if version_of(content := path.read_bytes()) != 1:
            raise SetupError("A later release has written this adapter. Upgrade sedna_like.")
        return config, msgspec.json.decode(content, type=_Record)
    except (OSError, msgspec.MsgspecError) as error:
        raise SetupError(
            "The folder is not a LoRA adapter, or is damaged. Give one that a job or peft wrote.",
            private=f"The cause: {cause_of(error)}.",
        ) from error


class AdapterWrapper(TorchWrapper):
    """The default methods of a text estimator: predict from strings, and save only the adapter.

    A path that ends in .safetensors or .pt still holds the whole `state_dict`, with the base.
    """

    suffixes = ("", *TorchWrapper.suffixes)

    def preprocessing_layers(self) -> list[PreprocessingLayer]:
        return [PreprocessingLayer(TOKENIZER, self._tokenizer_digest, False, ())]

    def predict(self, data: Any, *, batch_size: int = PREDICTION_BATCH_SIZE) -> Array:
        check_batch_size(batch_size)
        estimator, texts = self._estimator, self._estimator._texts(data)
        if not len(texts):
            return self.predict(["a"])[:0]
        sequences = estimator._tokens(texts, whole=False)
        lengths = [len(each["input_ids"]) for each in sequences]
        # A language model gives a score for each word of its vocabulary at each token.
        size = batch_size if estimator._task == "SEQ_CLS" else min(batch_size, 4)
        batches, answers = BatchesByLength(lengths, list, size, False).indices(), []
        for rows in batches:
            inputs = estimator._padded([sequences[row] for row in rows])
            ((output, _),) = self.predict_batches([Batch((inputs,), len(rows))])
            answers.append(as_array(on_cpu(estimator._answers(output.logits, inputs))))
        return np.concatenate(answers)[np.concatenate(batches).argsort()]

    def save(self, path: str) -> None:
        if path.endswith(TorchWrapper.suffixes):
            super().save(path)
            return
        # Not save_pretrained, whose files differ from run to run, and which may ask the hub.
        (folder := Path(path)).mkdir(parents=True, exist_ok=True)
        tensors = {key: each.cpu().contiguous() for key, each in self._adapter().items()}
        # Not save_file, whose file only its owner can read, whatever the umask.
        (folder / _WEIGHTS).write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        config = self.module.active_peft_config.to_dict() | {"inference_mode": True}
        (folder / ADAPTER_CONFIG).write_text(
            json.dumps(config, indent=2, sort_keys=True, default=sorted)
        )
        estimator = self._estimator
        digests = self._base_digest(), self._tokenizer_digest
        record = _Record(*digests, estimator.max_tokens, estimator.schema.classes)
        (folder / _RECORD).write_bytes(msgspec.json.encode(record))

    def load(self, path: str) -> None:
        if not Path(path).is_dir():
            super().load(path)
            return
        (config, record), own = read_settings(Path(path)), self.module.active_peft_config
        for name in ("task_type", "r", "lora_alpha", "use_rslora", "alpha_pattern"):
            if getattr(config, name) != getattr(own, name):
                raise MisfitError(f"its {name} is not the estimator's, {getattr(own, name)}")
        if record and record.base_digest != self._base_digest():
            raise MisfitError("it was trained on another base than the estimator's `pretrained`")
        if record and record.tokenizer_digest != self._tokenizer_digest:
            raise MisfitError("it was trained with another tokenizer than the estimator's")
        if (
            record
            and own.task_type == "SEQ_CLS"
            and record.classes != self._estimator.schema.classes
        ):
            raise MisfitError("its classes are not the estimator's, in their order")
        stored, adapter = safetensors.torch.load_file(Path(path, _WEIGHTS)), self._adapter()
        forms = [{(key, each.shape) for key, each in part.items()} for part in (stored, adapter)]
        if odd := sorted({key for key, _ in forms[0] ^ forms[1]}):
            raise MisfitError(f"they differ in the tensors {listed(odd)}")
        for key, tensor in adapter.items():
            tensor.copy_(stored[key])

    def load_weights(self, path: str) -> None:
        (self.load if Path(path).is_dir() else super().load_weights)(path)

    def _adapter(self) -> dict[str, Any]:
        """Return the adapter's tensors under peft's keys. They share the model's memory."""
        return dict(peft.get_peft_model_state_dict(self.module, save_embedding_layers=False))

    @cached_property
    def _tokenizer_digest(self) -> str:
        """A hash of the vocabulary, and of the tokens of some sample texts.

        The tokenizer's files would not do, since each release of transformers writes them anew.
        """
        tokenizer = self._estimator.tokenizer
        vocabulary = sorted(tokenizer.get_vocab().items())
        # Words of the vocabulary, run together, show the rules by which pieces are merged.
        words = "".join(word for word, _ in vocabulary[::16] if word.isalpha())
        texts = [_SAMPLE_TEXT, *(words[at : at + 40] for at in range(0, len(words), 40))]
        special = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.truncation_side
        tokens = tokenizer(texts, verbose=False).input_ids
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode([vocabulary, special, tokens]))

    def _base_digest(self) -> str:
        adapter = {tensor.data_ptr() for tensor in self._adapter().values()}
        base = (each.tensor for each in weights_of(self.module))
        digests = [digest_of(tensor) for tensor in base if tensor.data_ptr() not in adapter]
        return xxhash.xxh3_128_hexdigest(repr(digests).encode())
