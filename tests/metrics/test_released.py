import numpy as np
import pytest

from sedna_like import Checkpoints
from tests.metrics.test_jobs import SITES
from tests.support.waiting import free_address

pytestmark = pytest.mark.slow

MODEL = """
import numpy as np

from sedna_like import metrics

class Scored:
    def get_weights(self):
        return [np.zeros(1)]

    def set_weights(self, weights):
        pass

    def train(self, data):
        return self.evaluate(data)

    def evaluate(self, data):
        return {"recall": metrics.recall(data.y, data.x)}
"""


def test_a_released_aggregator_gets_bare_numbers_and_their_mean_is_marked(
    command, released, tmp_path
):
    (tmp_path / "model.py").write_text(MODEL)
    address = free_address()
    served = f"--listen={address}", "--workers=2", "--rounds=1"
    running = [command("aggregator", "--job=j", *served, env=released)]
    for name in "mixed", "ill":
        np.savez(tmp_path / name, x=SITES[name][0], y=SITES[name][1])
        own = f"--name={name}", f"--train-data={name}.npz", f"--valid-data={name}.npz", "--label=y"
        common = "--job=j", f"--aggregator={address}", "--estimator=model.py:Scored"
        running.append(command("worker", *common, *own))
    for process in running:
        process.wait()
    last = Checkpoints(tmp_path / "checkpoints", "j").load()
    assert last.site_eval_metrics == {"ill": {"recall": 1}, "mixed": {"recall": 2 / 3}}
    assert last.train_metrics == last.eval_metrics == {"recall": pytest.approx((4 * 2 / 3 + 1) / 5)}
    assert last.eval_means_of_sites == ("recall",)
