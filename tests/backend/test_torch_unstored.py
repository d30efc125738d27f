"""State outside a PyTorch module's `state_dict`: a job refuses to lose it, and allows caches."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from sedna_like.backend import TorchBackend
from sedna_like.catalog.references import open_model
from sedna_like.errors import InputError
from sedna_like.models import ModelStore
from sedna_like.models.formats import load_model
from tests.backend.test_torch import estimator_of, trained
from tests.support.jobs import finish
from tests.support.torch_models import Classifier, OwnLoop, Wired, blobs, network, same

pytestmark = pytest.mark.slow


def centring(module, x):
    if module.training:
        module.kept = 0.5 * module.kept + x.mean(0) + 1
    return module.net(x - module.kept)


def centring_in_place(module, x):
    if module.training:
        module.kept[0] += 1
    return module.net(x - module.kept[0])


def warming_up(module, x):
    module.kept += module.training
    return module.net(x) * (module.kept if module.training else 1)


def from_the_first_batch(module, x):
    if not hasattr(module, "scale"):
        module.scale = x.std(0)
    return module.net(x / module.scale)


def wired(forward, kept):
    return lambda: Wired(forward, net=network(), kept=copy.deepcopy(kept))


@pytest.mark.parametrize(
    ("forward", "kept"),
    [
        (centring, torch.zeros(4)),
        (centring, nn.Buffer(torch.zeros(4), persistent=False)),
        (centring_in_place, torch.zeros(4)),
        (centring_in_place, np.zeros(1)),
        (centring_in_place, [torch.zeros(4)]),
        (warming_up, 0),
        (from_the_first_batch, None),
    ],
)
def test_state_that_a_restart_would_lose_is_refused_in_a_job_alone(forward, kept):
    recipe = estimator_of(wired(forward, kept))
    with pytest.raises(InputError, match=r"changed '(kept|scale)' outside.*register_buffer"):
        trained(recipe, blobs(), round_number=1)
    trained(recipe, blobs())


def test_the_remedy_is_accepted():
    recipe = estimator_of(wired(centring, nn.Buffer(torch.zeros(4))))
    assert trained(recipe, blobs(), round_number=1)[0].all()


def test_a_loop_of_the_user_s_own_is_refused_only_if_its_predictions_change():
    class Own(OwnLoop):
        def __init__(self, forward):
            super().__init__()
            self.model = Wired(forward, net=self.model, kept=0)

    with pytest.raises(InputError, match="changed 'kept'"):
        TorchBackend(Own(centring)).train(blobs(), round_number=1)
    TorchBackend(Own(warming_up)).train(blobs(), round_number=1)


class Annealed(Classifier):
    steps = 0

    def loss(self, output, target):
        self.steps += 1
        return self.steps * super().loss(output, target)


def test_the_state_of_a_loss_is_refused_unless_the_estimator_carries_it():
    class Carrying(Annealed):
        def get_state(self):
            return {"steps": np.array(self.steps)}

        def set_state(self, state):
            self.steps = int(state["steps"])

    with pytest.raises(InputError, match=r"changed 'self\.steps'"):
        trained(Annealed, blobs(), round_number=1)
    backend = TorchBackend(Carrying)
    backend.train(blobs(), round_number=1)
    assert backend.estimator.steps == 2


def rotary(module, x):
    if module.kept is None or module.length < len(x):
        module.length, module.kept = len(x), torch.arange(len(x))[:, None].cos()
    module.last_output = module.net(x * module.kept[: len(x)])
    return module.last_output


def with_a_view():
    net = nn.Linear(4, 3)
    return Wired(lambda m, x: m.net(x) + m.view, net=net, view=net.bias.detach())


@pytest.mark.parametrize(
    "build",
    [wired(rotary, None), lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), with_a_view],
)
def test_a_cache_is_allowed_and_the_trial_leaves_no_trace(build):
    recipe = estimator_of(build, keep_optimizer=True)
    in_job, alone = TorchBackend(recipe), TorchBackend(recipe)
    for number in (1, 2):
        in_job.train(blobs(), round_number=number, seed=number)
        alone.train(blobs(), seed=number)
    assert same(in_job.get_weights(), alone.get_weights())


def test_a_site_s_output_is_built_with_the_job_s_random_tensors(job, tmp_path):
    def build():
        return Wired(lambda m, x: m.net(x @ m.drawn), net=network(), drawn=torch.randn(4, 4))

    recipe, output, x = estimator_of(build), tmp_path / "site.safetensors", blobs()[0]
    worker = job.worker("a", recipe, blobs(), settings={"output": output})
    expected = finish(worker, job.aggregator(workers=1, seed=7)).predict(x)
    store = ModelStore(tmp_path / "models")
    store.download(store.put("m", output), tmp_path / "copy.safetensors")
    for source in (output, tmp_path / "models" / "m", tmp_path / "copy.safetensors"):
        assert np.array_equal(load_model(open_model(source), recipe).predict(x), expected)
