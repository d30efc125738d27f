"""Incremental learning: collect uncertain inputs, fine-tune on them, promote the better model."""

from sedna_like.incremental.hard_examples import HardExamples
from sedna_like.incremental.step import Outcome, retrain

__all__ = ["HardExamples", "Outcome", "retrain"]
