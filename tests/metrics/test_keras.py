import numpy as np
import pytest

from sedna_like import simulate
from sedna_like.backend.protocol import read_result
from sedna_like.federated.results import Result, pool_results
from sedna_like.metrics.statistics import with_class_values
from sedna_like.settings.policy import PolicySettings, SitePolicy
from tests.metrics.test_functions import skewed_rows

pytestmark = pytest.mark.slow


def echo(width, loss, **metrics):
    """A model whose outputs are its inputs."""
    import keras

    same = keras.layers.Dense(width, kernel_initializer="identity")
    model = keras.Sequential([keras.Input((width,)), same])
    model.compile(keras.optimizers.SGD(0.0), loss, **metrics)
    return model


def all_metrics():
    from keras import metrics as m

    return [
        m.CategoricalAccuracy(),
        m.MeanAbsoluteError(),
        m.RootMeanSquaredError(),
        m.R2Score(),
        m.R2Score("variance_weighted_average", num_regressors=3),
        m.R2Score(None),
        m.TruePositives(),
        m.FalsePositives([0.2, 0.6]),
        m.FalseNegatives(),
        m.TrueNegatives(),
        m.Precision(class_id=1),
        m.Precision(top_k=2),
        m.Recall([0.3, 0.5]),
        m.F1Score(),
        m.F1Score("micro", threshold=0.4),
        m.FBetaScore("weighted", beta=2.0),
        m.FBetaScore("macro", beta=0.5),
        m.AUC(),
        m.AUC(curve="PR"),
        m.AUC(20, "PR", "minoring"),
        m.AUC(20, "ROC", "majoring"),
        m.AUC(curve="PR", multi_label=True, num_labels=3, label_weights=[1, 2, 3]),
        m.AUC(multi_label=True, num_labels=3),
        m.PrecisionAtRecall(0.8, class_id=2),
        m.RecallAtPrecision(0.8),
        m.SensitivityAtSpecificity(0.9),
        m.SpecificityAtSensitivity(0.9, class_id=0),
        m.OneHotMeanIoU(3, dtype="float32"),
        m.OneHotIoU(3, [0, 2], dtype="float32"),
    ]


def test_pooled_over_skewed_sites_each_metric_is_that_of_keras_on_all_rows():
    from sedna_like.backend import KerasBackend

    weighted = ["accuracy", *all_metrics()]
    model = echo(3, "mse", metrics=["accuracy"], weighted_metrics=weighted, run_eagerly=True)
    backend = KerasBackend(model)
    for seed in range(3):
        labels, scores, weights, sites = skewed_rows(seed, 3)
        columns = [part.astype("f4") for part in (scores, np.eye(3)[labels], weights)]
        results = []
        for rows in filter(len, sites):
            returned = backend.evaluate(tuple(part[rows] for part in columns), batch_size=600)
            results.append(Result(len(rows), *read_result(returned, "evaluate")))
        # In two steps, as through a relay.
        whole = pool_results([pool_results(results[:2]), pool_results(results[2:])])
        got = with_class_values(whole.metrics, whole.statistics)
        x, y, weights = columns
        expected = model.evaluate(x, y, 600, 0, weights, return_dict=True)
        assert whole.statistics.keys() == expected.keys()
        for name, value in expected.items():
            assert got[name] == pytest.approx(np.mean(value), rel=1e-4), name
            if np.ndim(value):
                by_class = [got[f"{name}/{index}"] for index in range(len(value))]
                assert by_class == pytest.approx(value, rel=1e-4), name


def test_an_estimator_that_calls_keras_itself_is_pooled_where_its_numbers_are_the_models(tmp_path):
    import keras

    class Doubled(keras.metrics.MeanAbsoluteError):
        def result(self):
            return 2 * super().result()

    class Own:
        def __init__(self):
            rmse = keras.metrics.RootMeanSquaredError(name="rmse")
            self.model = echo(1, "mse", metrics=[rmse, Doubled(name="doubled")])

        def train(self, data):
            return self.model.fit(data.x, data.y, epochs=2, verbose=0)

        def evaluate(self, data):
            logs = self.model.evaluate(data.x, data.y, return_dict=True, verbose=0)
            return logs | {"loss": 100.0}

    sites = [(np.zeros((4, 1), "f4"), np.full((4, 1), target, "f4")) for target in (1, 7)]
    last = simulate(Own, sites, sites, store=tmp_path, job="j", rounds=1)
    assert last.train_metrics == {"doubled": 8, "loss": 25, "rmse": 5}
    assert last.eval_metrics == {"doubled": 8, "loss": 100, "rmse": 5}
    assert last.eval_means_of_sites == ("doubled", "loss")


def test_a_mean_of_no_rows_is_left_out():
    from sedna_like.backend import KerasBackend

    backend = KerasBackend(echo(1, "mse", weighted_metrics=["mae"]))
    x, y = np.zeros((4, 1), "f4"), np.ones((4, 1), "f4")
    for weight, expected in (1, 1), (0, None):
        returned = backend.evaluate((x, y, np.full(4, weight, "f4")))
        assert read_result(returned, "evaluate")[0].get("mae") == expected


@pytest.mark.parametrize("policy", [{"min_count": 10}, {"withhold": ["histograms"]}])
def test_counts_at_several_thresholds_are_held_back_as_the_histogram_that_they_are(policy):
    from keras import metrics as m

    from sedna_like.backend import KerasBackend

    kinds = m.Recall, m.Precision, m.TruePositives, m.TrueNegatives
    kinds += m.FalsePositives, m.FalseNegatives
    thresholds = [band / 20 for band in range(1, 20)]
    several = [kind(thresholds, name=f"{kind.__name__}_by_band") for kind in kinds]
    single = [kind(name=kind.__name__) for kind in kinds]
    backend = KerasBackend(echo(1, "mse", metrics=[*several, *single]))
    scores = np.linspace(0, 1, 100, dtype="f4")[:, None]

    def sent(labels):
        returned = backend.evaluate((scores, labels.astype("f4")))
        result = Result(100, *read_result(returned, "evaluate"))
        return result.permitted_by(SitePolicy(PolicySettings(**policy)))

    result = sent(np.arange(100) % 2)
    assert result.statistics.keys() == {"loss", *(each.name for each in single)}
    assert result.metrics["Recall_by_band"] == pytest.approx(0.5, abs=0.02)
    # One row's recall, averaged over the thresholds, is that row's score.
    assert "Recall_by_band" not in sent(np.arange(100) == 70).metrics
