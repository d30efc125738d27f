"""The parts of a PyTorch loop, one by one: schedules, state, batches, labels and files."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils import parametrizations, rnn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from sedna_like import simulate
from sedna_like.backend import TorchBackend
from sedna_like.backend.torch.devices import device_for
from sedna_like.data import load
from sedna_like.errors import InputError
from sedna_like.models import ModelStore, export
from tests.backend.test_torch import ONE_ROW, estimator_of, numbers, trained
from tests.support import torch_loops as loops
from tests.support.jobs import finish
from tests.support.torch_models import Classifier, Line, Wired, blobs, network, private, same

pytestmark = pytest.mark.slow


class Slope(Line):
    """Each step lowers the bias by exactly the learning rate."""

    def loss(self, output, target):
        return output.mean()

    def build_scheduler(self, optimizer):
        return lr_scheduler.ExponentialLR(optimizer, 0.5)


def variant(base, **members):
    return type("Variant", (base,), members)


def test_a_schedule_starts_at_the_job_s_rate_and_follows_a_new_one():
    backend = TorchBackend(Slope)
    first = backend.get_state()
    for rate, bias in ((1, -1), (1, -1.5), (4, -2.5), (1, -2.625)):
        backend.train(ONE_ROW, learning_rate=rate)
        assert numbers(backend.get_weights())[1] == bias
    backend.set_state(first)  # as when the first round is repeated
    backend.train(ONE_ROW)
    assert numbers(backend.get_weights())[1] == -2.875


def with_scheduler(self, parameters):
    optimizer = optim.SGD(parameters, 0.1)
    lr_scheduler.LambdaLR(optimizer, lambda step: step)
    return optimizer


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"build_optimizer": with_scheduler}, "nothing would step.*build_scheduler"),
        ({"build_scheduler": lambda *_: []}, "returned a list"),
        ({"scheduler_interval": "batch"}, "Give 'step' or 'epoch'"),
        ({"build_scheduler": lambda _, o: lr_scheduler.ReduceLROnPlateau(o, "max")}, "`mode`"),
        ({"build_optimizer": lambda _, p: optim.SGD([*p, nn.Parameter(torch.ones(1))])}, "lose"),
        ({"build_optimizer": lambda _, p: [optim.SGD(p)] * 2}, "train.. of your own"),
    ],
)
def test_a_loop_that_would_differ_from_the_plain_one_is_refused(members, message):
    with pytest.raises(InputError, match=message):
        trained(variant(Slope, **members), ONE_ROW)


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adagrad])
def test_fedprox_pulls_sparse_and_dense_embeddings_alike(optimizer):
    def weights(sparse):
        members = {"build_optimizer": lambda _, parameters: optimizer(parameters, 0.5)}
        recipe = estimator_of(lambda: nn.EmbeddingBag(20, 3, sparse=sparse), **members)
        return trained(recipe, (loops.TOKENS, loops.Y), batch_size=2, proximal_mu=0.5)[0]

    np.testing.assert_allclose(weights(sparse=True), weights(sparse=False), atol=1e-5)


def test_a_line_search_finds_the_minimum_with_the_proximal_term():
    def lbfgs(_, parameters):
        return optim.LBFGS(parameters, line_search_fn="strong_wolfe")

    # (w + b - 1)^2 + (w^2 + b^2) is least at w = b = 1/3.
    found = trained(variant(Line, build_optimizer=lbfgs), ONE_ROW, proximal_mu=2)
    assert numbers(found) == pytest.approx([1 / 3, 1 / 3], abs=1e-4)


def test_only_a_copy_of_trainable_parameters_is_taken_to_change():
    def build():
        stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)
        stack.layers[0].requires_grad_(False)
        net, frozen_norm = nn.Linear(4, 4), nn.LayerNorm(4).requires_grad_(False)
        target, ema = (m.requires_grad_(False) for m in (copy.deepcopy(net), nn.Linear(4, 4)))
        return Wired(None, stack=stack, norm=frozen_norm, net=net, target=target, net_ema=ema)

    roles = estimator_of(build)().weight_roles()
    frozen, trainable = ["frozen"], ["trainable"]
    assert roles == frozen * 12 + trainable * 12 + frozen * 2 + trainable * 2 + ["statistic"] * 4


def test_a_frozen_part_is_no_copy_by_a_constant_a_clone_in_a_stack_or_a_part_of_a_word():
    def build():
        block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        cinema = nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(4), nn.PReLU(4))
        blocks = nn.ModuleList([copy.deepcopy(block).requires_grad_(False), block])
        head = nn.Sequential(nn.LayerNorm(4), nn.PReLU(4))
        return Wired(None, cinema=cinema.requires_grad_(False), blocks=blocks, head=head)

    assert estimator_of(build)().weight_roles()[:16] == ["frozen"] * 15 + ["trainable"]


@pytest.mark.parametrize("hold", [lambda each: [each], lambda each: {"critic": each}])
def test_optimisers_in_a_list_or_a_dict_survive_a_restart(hold):
    class Several:
        def __init__(self):
            self.model = nn.Linear(1, 1)
            self.optimizers = hold(optimizer := optim.Adam(self.model.parameters()))
            self.step = optimizer.step

        def train(self, data):
            self.model.zero_grad()
            self.model(torch.randn(3, 1)).square().sum().backward()
            self.step()

    first, restarted = TorchBackend(Several), TorchBackend(Several)
    first.train(ONE_ROW, seed=1)
    restarted.set_weights(first.get_weights())
    restarted.set_state(first.get_state())
    for backend in (first, restarted):
        backend.train(ONE_ROW, seed=2)
    assert same(first.get_weights(), restarted.get_weights())


@pytest.mark.parametrize(
    ("part", "change", "remedy"),
    [
        (nn.Parameter(torch.ones(1), False), lambda t: t.data.add_(1), "Leave requires_grad on"),
        (nn.Buffer(torch.tensor(torch.inf)), torch.Tensor.zero_, "finite first value"),
        (nn.Buffer(torch.eye(2).to_sparse()), lambda t: t.mul_(2), "dense buffer"),
    ],
)
def test_a_change_that_a_job_would_lose_is_refused_in_a_job_alone(part, change, remedy):
    def forward(module, x):
        change(module.part)
        return module.net(x)

    recipe = estimator_of(lambda: Wired(forward, net=network(), part=copy.deepcopy(part)))
    with pytest.raises(InputError, match=f"changed 'part'.*{remedy}"):
        trained(recipe, blobs(), round_number=1)
    trained(recipe, blobs())


def test_a_local_layer_may_hold_a_mask_of_infinities(tmp_path):
    recipe = variant(loops.CausalTransformer, local_layers=("mask",))
    last = simulate(recipe, [recipe().data()], job="job", store=tmp_path, rounds=2)
    assert all(np.isfinite(tensor).all() for tensor in last.weights)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(torch.inf).expand(3),
        lambda: torch.tensor([1j]).conj(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.ones(0),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_constant_buffer_of_any_kind_is_set_trained_saved_and_loaded(make, tmp_path):
    recipe = estimator_of(lambda: Wired(lambda m, x: m.net(x), net=network(), c=nn.Buffer(make())))
    backend = TorchBackend(recipe)
    backend.set_weights(backend.get_weights())
    backend.train(blobs(), round_number=1)
    again = TorchBackend(recipe, fine_tune_from=backend.save(tmp_path / "model.pt"))
    assert same(again.get_weights(), backend.get_weights())
    assert torch.equal(again.estimator.model.c.to_dense(), make().to_dense())


def test_a_buffer_that_takes_its_shape_from_the_first_batch_is_explained():
    backend = TorchBackend(Classifier)
    backend.set_weights(weights := backend.get_weights())
    backend.estimator.model[1].running_mean.resize_(9)
    with pytest.raises(InputError, match=r"changed its shape.*Call the model once"):
        backend.set_weights(weights)


def test_extra_state_that_is_a_tensor_is_set():
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return torch.tensor(self.count)

        def set_extra_state(self, state):
            self.count = int(state)

    estimator = estimator_of(lambda: Counting(1, 1, bias=False))()
    estimator.set_weights([np.ones((1, 1)), np.array(7)])
    assert estimator.model.count == 7


def ema_in_a_hook(self, parameters):
    optimizer = optim.SGD(parameters, 0.1)
    optimizer.register_step_post_hook(lambda *_: self.model[0].weight.mul_(0.5))
    return optimizer


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (loops.EpochScheduler, "has only steps"),
        (loops.Plateau, "has only steps"),
        (variant(Classifier, collate=lambda _, rows: rows), "could mix them"),
        (variant(Classifier, build_optimizer=lambda _, p: optim.LBFGS(p)), "needs no closure"),
        (variant(Classifier, build_optimizer=lambda _, p: optim.SparseAdam(p)), "no sparse"),
        (loops.SharpnessAware, "needs no closure"),
        (loops.ComplexWeights, "complex parameters"),
        (loops.LossWithParameters, "outside the model"),
        (variant(loops.FrozenBase, build_optimizer=ema_in_a_hook), "changed '0.weight'"),
    ],
)
def test_what_dp_sgd_cannot_follow_is_refused_before_it_trains(recipe, message):
    with pytest.raises(InputError, match=message):
        private(recipe, blobs())


def test_dp_sgd_steps_a_schedule_and_the_check_leaves_no_trace():
    class Steps:
        clip = 1.0

        def run(self, clipped_sum, apply):
            for _ in range(2):
                apply([np.zeros((1, 1)), np.ones(1)])

    backend, training = private(variant(Slope, scheduler_interval="step"), ONE_ROW)
    for _ in range(2):
        training.train(Steps(), {"learning_rate": 1})
    assert numbers(backend.get_weights()) == [0, -1.875]


def test_a_dict_is_split_by_its_keys_or_refused():
    x, y = map(torch.tensor, blobs())
    expected = trained(Classifier, [(x, y)])
    assert same(trained(Classifier, [{"image": x, "label": y}]), expected)
    assert same(trained(Classifier, [{"input": x, "diagnosis": y}]), expected)
    with pytest.raises(InputError, match=r"define collate.*'image', 'diagnosis'"):
        trained(Classifier, [{"image": x, "diagnosis": y}])
    weighted = {"x": np.ones((1, 1)), "y": np.ones(1), "sample_weight": np.array([0.5])}
    assert numbers(trained(Line, [weighted])) == [0.25, 0.25]


def test_collate_gets_the_rows_of_every_form_of_data_and_of_predict():
    def doubled(_, rows):
        return 2 * torch.stack([x for x, _ in rows]), torch.stack([y for _, y in rows])

    recipe, (x, y) = variant(Classifier, collate=doubled), blobs()
    rows = TensorDataset(torch.tensor(x), torch.tensor(y))
    expected = trained(Classifier, (2 * x, y), shuffle=False)
    for data in ((x, y), rows, list(rows)):
        assert same(trained(recipe, data, shuffle=False), expected)
    twice = DataLoader(TensorDataset(torch.tensor(2 * x), torch.tensor(y)), 32)
    assert same(trained(recipe, DataLoader(rows, 32)), trained(Classifier, twice))
    with pytest.raises(InputError, match="never be called"):
        trained(recipe, DataLoader(rows, None))
    for data in (x, rows, list(torch.tensor(x))):
        assert np.array_equal(
            TorchBackend(recipe).predict(data), TorchBackend(Classifier).predict(2 * x)
        )


def test_ragged_rows_train_in_a_job_and_count_as_sequences(tmp_path):
    x, y = [sequence.numpy() for sequence, _ in loops.RAGGED], loops.Y.numpy()
    last = simulate(loops.TimeFirst, [(x, y)], (x, y), job="job", store=tmp_path, rounds=1)
    assert list(last.workers.values()) == [24]
    with pytest.raises(InputError, match=r"differ in length.*Pad them"):
        export(loops.TimeFirst, job="job", store=tmp_path, models=tmp_path / "m", data=x)
    sequences = [sequence for sequence, _ in loops.RAGGED]
    for inputs in (rnn.pad_sequence(sequences), rnn.pack_sequence(sequences, False)):
        assert estimator_of(loops.recurrent)().train([(inputs, loops.Y)])["num_samples"] == 24


def test_predictions_are_joined_along_their_rows():
    def stack(_, rows):
        return torch.stack([x for x, _ in rows], 1), None

    x = loops.SEQUENCES.numpy()
    by_time = estimator_of(lambda: nn.Linear(4, 3), collate=stack)()
    np.testing.assert_allclose(by_time.predict(x, batch_size=7), by_time.predict(x), atol=1e-6)
    assert by_time.predict(x, batch_size=7).shape == (5, 24, 3)
    squeezed = estimator_of(lambda: Wired(lambda m, x: m.net(x).squeeze(), net=nn.Linear(4, 3)))()
    assert squeezed.predict(blobs(9)[0], batch_size=4).shape == (9, 3)
    assert "accuracy" in squeezed.train(blobs(33))


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: (output - target) ** 2,
        lambda output, target: (target.float() * 2 - 2 * output).square() / 4,
        lambda output, target: (output.squeeze() - target) ** 2,
        lambda output, target: (output.flatten() - target.flatten()) ** 2,
        lambda output, target: 2 * functional.huber_loss(output, target, delta=100),
        nn.MSELoss(),
    ],
)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_each_label_meets_its_own_row(loss, shape):
    x, y = np.array([[1.0], [2], [3]]), np.array([1.0, 0, 2]).reshape(shape)
    found = trained(variant(Line, loss=staticmethod(loss)), (x, y))
    assert numbers(found) == pytest.approx([7 / 6, 1 / 2])


def test_pairs_that_a_loss_asks_for_are_kept_and_other_shapes_refused():
    shapes = []

    def pairwise(_, output, target):
        shapes.append((differences := output[:, 0][:, None] - target).shape)
        return differences.mean()

    trained(variant(Line, loss=pairwise), (np.ones((3, 1)), np.ones(3)))
    assert shapes == [(3, 3)]
    wide = variant(Classifier, loss=staticmethod(functional.mse_loss))
    with pytest.raises(InputError, match=r"\(rows, 3\) and labels of shape \(rows, 1\)"):
        trained(wide, (blobs()[0], np.ones((40, 1))))


def test_labels_keep_their_precision_unless_an_operation_takes_no_other():
    seen, labels = [], np.array([2.0**40 + 1, 0.1])

    def loss(_, output, target):
        seen.extend(target.tolist())
        written = target.clone()
        written[torch.tensor([0])] = output.new_zeros(1)
        assert written.tolist() == [0, 0.1]
        return functional.binary_cross_entropy(output.sigmoid(), target.clamp(0, 1))

    recipe = estimator_of(lambda: nn.Linear(1, 1).bfloat16(), loss=loss)
    trained(recipe, (np.ones((2, 1)), labels), shuffle=False)
    assert seen == labels.tolist()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_the_loss_is_that_of_all_labels_that_are_not_ignored(dtype):
    labels = np.random.default_rng(0).integers(0, 3, (24, 4))
    labels[8:16, 1:], labels[16:] = 255, 255
    loss = nn.CrossEntropyLoss(ignore_index=255)
    estimator = estimator_of(lambda: nn.Conv1d(5, 3, 1), loss=staticmethod(loss))()
    whole = loss(estimator.model(loops.SEQUENCES), torch.tensor(labels)).item()
    result = estimator.evaluate((loops.SEQUENCES, labels.astype(dtype)), batch_size=8)
    assert (result["loss"], result["num_samples"]) == (pytest.approx(whole), 24)


def test_an_output_object_is_predicted_by_a_stored_model(tmp_path):
    def build():
        return Wired(lambda m, x: SimpleNamespace(logits=m.net(x), more=None), net=network())

    recipe, x = estimator_of(build, loops.OutputDataclass), blobs()[0]
    simulate(recipe, [blobs()], job="job", store=tmp_path, rounds=1)
    export(recipe, job="job", store=tmp_path, models=tmp_path / "m", data=x, format="safetensors")
    assert ModelStore(tmp_path / "m").get("job", estimator=recipe).predict(x).shape == (40, 3)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_fine_tuning_loads_what_load_state_dict_loads(tmp_path):
    def compiled_part():
        return nn.Sequential(torch.compile(nn.Linear(4, 3), backend="eager"))

    def plain():
        return nn.Sequential(nn.Linear(4, 3))

    uncounted = {k: v for k, v in network().state_dict().items() if "num_batches" not in k}
    older = nn.utils.weight_norm(nn.Linear(4, 3)).state_dict()
    cases = [
        (network, uncounted),
        (lambda: parametrizations.weight_norm(nn.Linear(4, 3)), older),
        (plain, torch.compile(plain(), backend="eager").state_dict()),
        (plain, compiled_part().state_dict()),
        (compiled_part, plain().state_dict()),
        (lambda: nn.LazyLinear(3), nn.Linear(4, 3).state_dict()),
        (loops.Graph, loops.Graph().state_dict()),
    ]
    for build, state in cases:
        torch.save(state, tmp_path / "base.pt")
        backend = TorchBackend(estimator_of(build), fine_tune_from=tmp_path / "base.pt")
        assert same(backend.get_weights()[:1], [next(iter(state.values())).numpy()])
        assert "_orig_mod" not in str(list(torch.load(backend.save(tmp_path / "saved.pt"))))


def test_a_lightning_module_is_told_what_to_write():
    class Lit(nn.Linear):
        def training_step(self, batch, index):
            return self(batch[0]).sum()

    with pytest.raises(InputError, match=r"TorchEstimator.*return Lit.*training_step.*build_opt"):
        trained(Lit(4, 3), blobs())
    with pytest.raises(InputError, match=r"return Linear.*def loss\(self, output, target\)`\.$"):
        trained(nn.Linear(4, 3), blobs())


def test_a_folder_of_images_trains_a_stock_convolution_with_the_line_that_the_error_names(tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / colour).mkdir()
        Image.new("RGB", (8, 8), colour).save(tmp_path / colour / "a.png")
    images = load(tmp_path, image_size=(8, 8)).x, np.arange(2)
    model = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    with pytest.raises(InputError, match="Add this line") as refusal:
        trained(estimator_of(lambda: model), images)
    exec(str(refusal.value).partition("returns the model: ")[2], {"model": model})
    assert estimator_of(lambda: model)().train(images)["num_samples"] == 2


def test_a_float64_model_leaves_apple_s_gpu():
    assert device_for(network().double(), "mps") == "cpu"
    assert (device_for(network(), "mps"), device_for(network().double(), "cuda")) == ("mps", "cuda")


def test_a_job_that_has_frozen_a_copy_goes_on_with_it_frozen(job):
    def build():
        net = nn.Linear(4, 3)
        return Wired(lambda m, x: m.net(x), net=net, kept=copy.deepcopy(net).requires_grad_(False))

    earlier = estimator_of(build, weight_roles=lambda _: ["trainable"] * 2 + ["frozen"] * 2)
    for rounds, recipe in enumerate((earlier, estimator_of(build)), 1):
        last = finish(job.aggregator(workers=1, rounds=rounds), job.worker("a", recipe, blobs()))
    assert last.round == 2


def test_a_model_with_an_infinite_mask_serves_as_initial_model(tmp_path):
    recipe, file = loops.CausalTransformer, tmp_path / "first.safetensors"
    recipe().save(file)
    last = simulate(
        recipe, [recipe().data()], job="j", store=tmp_path, rounds=1, initial_model=file
    )
    assert any(np.isinf(tensor).any() for tensor in last.weights)
