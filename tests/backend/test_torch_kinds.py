"""With one site, a job ends with the weights of the plain PyTorch loop, for every kind of loop."""

import numpy as np
import pytest
import safetensors.torch
import torch

from sedna_like import Checkpoints, TorchEstimator, simulate
from sedna_like.backend.export.named_tensors import named_outputs
from sedna_like.federated.logic.rounds import seed_for
from sedna_like.models import ModelStore, export
from tests.support.torch_loops import BATCH_SIZE, KINDS

pytestmark = pytest.mark.slow

ROUNDS, EPOCHS, SEED = 2, 2, 3


def plain_loop(kind, first_weights):
    """Train without a job and without a pause. Only the seeds of the rounds are the job's."""
    recipe = kind()
    model = recipe.model
    with torch.no_grad():
        recipe.plain_predict(model.eval())  # This builds a lazy layer.
    tensors = {id(t): t for t in model.state_dict(keep_vars=True).values() if torch.is_tensor(t)}
    dense = [tensor for tensor in tensors.values() if not tensor.is_sparse]
    for tensor, array in zip(dense, first_weights, strict=True):
        raw = torch.frombuffer(bytearray(array.tobytes()), dtype=tensor.dtype)
        tensor.data = raw.reshape(tensor.shape)
    model.train()
    seeds = [seed_for(SEED, round, "site") for round in range(1, ROUNDS + 1)]
    if not isinstance(recipe, TorchEstimator):
        for seed in seeds:
            torch.manual_seed(seed)
            recipe.train(recipe.data(), EPOCHS)
        return recipe, model.eval()
    optimizer = recipe.build_optimizer([p for p in model.parameters() if p.requires_grad])
    scheduler = recipe.build_scheduler(optimizer)
    for epoch in range(ROUNDS * EPOCHS):
        if epoch % EPOCHS == 0:
            torch.manual_seed(seeds[epoch // EPOCHS])
        losses = []
        for batch in recipe.plain_batches(epoch):
            losses.append(recipe.plain_step(model, optimizer, batch))
            if recipe.steps_scheduler_by_batch:
                scheduler.step()
        recipe.plain_epoch_end(scheduler, np.mean(losses))
    return recipe, model.eval()


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_resumed_job_and_its_export_equal_the_plain_loop(kind, tmp_path):
    store, models, output = tmp_path / "store", tmp_path / "models", tmp_path / "site.safetensors"
    settings = {"job": "job", "store": store, "seed": SEED, "backend": "torch", "output": output}
    settings["hyperparameters"] = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "shuffle": False}
    for rounds in range(1, ROUNDS + 1):  # Each run builds a new estimator, as a restart does.
        last = simulate(kind, {"site": kind().data()}, rounds=rounds, **settings)
    first = Checkpoints(store, "job").load(0).weights
    recipe, model = plain_loop(kind, first)

    assert last.workers == {"site": len(kind.x)}
    assert [w.tobytes() for w in last.weights] != [w.tobytes() for w in first]
    state, saved = model.state_dict(), safetensors.torch.load_file(output)
    dense = {key: t for key, t in state.items() if torch.is_tensor(t) and not t.is_sparse}
    torch.testing.assert_close(saved, dense, rtol=0, atol=0, equal_nan=True)

    export(kind, job="job", store=store, models=models, format=kind.format, data=recipe.inputs())
    served = ModelStore(models).get("job", estimator=None if kind.format == "onnx" else kind)
    predicted = next(iter(named_outputs(served.predict(recipe.inputs())).values()))
    with torch.no_grad():
        np.testing.assert_allclose(predicted, recipe.plain_predict(model), atol=1e-5)
