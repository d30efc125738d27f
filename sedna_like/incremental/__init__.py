"""Keep the hard examples, fine-tune on them once they are labelled, and promote what is better."""

from sedna_like.incremental.hard_examples import HardExamples
from sedna_like.incremental.step import Outcome, retrain

__all__ = ["HardExamples", "Outcome", "retrain"]
