"""An estimator that lets a test act in the middle of a round."""

import threading

from tests.support.jobs import Adder
from tests.support.waiting import PATIENCE_SECONDS


class Held(Adder):
    """Trains only once it is let go."""

    def __init__(self):
        super().__init__()
        self.began, self.go = threading.Event(), threading.Event()

    def train(self, data):
        self.began.set()
        assert self.go.wait(PATIENCE_SECONDS)
        return super().train(data)
