"""Tiny pretrained models, made from a configuration, and sentences that they can learn."""

import numpy as np

from sedna_like import DataSource

MOODS = {"bad": ("awful", "poor"), "fair": ("plain", "usual"), "good": ("great", "fine")}
FILLERS = ("the", "food", "film", "phone", "was", "very", "today", "a")


def write_base(folder, kind, seed=0):
    """Save a random "bert" or "gpt2" of one layer into `folder`, with a tokenizer of words."""
    import tokenizers
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[END]", *FILLERS, *(w for each in MOODS.values() for w in each)]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]"} if kind == "bert" else {"eos_token": "[END]"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="[UNK]", **special
    )
    sizes = {"vocab_size": len(words), "hidden_size": 32, "max_position_embeddings": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    own = {"intermediate_size": 32} if kind == "bert" else {"bos_token_id": 2, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **own)
    maker = transformers.BertForMaskedLM if kind == "bert" else transformers.GPT2LMHeadModel
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        maker(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def reviews(count, seed=0, shares=(1, 1, 1)):
    """Return sentences of two to six words, one of which gives away the label."""
    random = np.random.default_rng(seed)
    labels = random.choice(list(MOODS), count, p=np.divide(shares, sum(shares)))
    texts = [
        " ".join([*random.choice(FILLERS, random.integers(1, 6)), random.choice(MOODS[label])])
        for label in labels
    ]
    return DataSource(np.array(texts, object), labels, text=("review",))
