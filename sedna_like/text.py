"""Estimators that fine-tune pretrained language models. They need the extra `text`."""

from sedna_like.backend.torch.text import LanguageModel, TextClassifier

__all__ = ["LanguageModel", "TextClassifier"]
