"""A classifier's metrics, such as accuracy. Each result carries sums that sites can add."""

from numpy.typing import ArrayLike

from sedna_like.metrics.predictions import Average, Predictions


def accuracy(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> float:
    """Return the share of correct predictions. The job's report gets its confusion matrix too.

    With several classes and a `threshold`, a prediction is correct only if all its classes are.

    Args:
        labels: The class of each row, pixel or step as a number from 0, or a 0 or 1 for each class.
        outputs: A score for each class, or the probability of class 1 of two.
        sample_weight: How much each row, pixel or step counts. With 0 it is left out.
        threshold: A class is predicted when its score is above this. By default the highest score
            wins, and a single probability must be above 0.5. Rows with several labels need it.
        class_axis: The axis of `outputs` that has the classes, such as 1 in PyTorch and -1 in
            Keras. It is needed only where the shapes fit more than one axis.
        ignore_index: A label that is left out, such as 255 for unlabelled pixels. The default is
            what PyTorch's losses take for padding.
    """
    rows = Predictions(labels, outputs, sample_weight, class_axis, ignore_index)
    return rows.accuracy(threshold)


def precision(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> float:
    """Return the precision: the share of the predictions of a class that are correct.

    The arguments are those of `accuracy`. With `average`, each class that occurs counts once
    ("macro") or by its rows ("weighted"), or all classes' counts are added first ("micro").
    """
    rows = Predictions(labels, outputs, sample_weight, class_axis, ignore_index)
    return rows.ratio("precision", threshold, average)


def recall(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> float:
    """Return the recall: the share of a class's rows that are predicted as that class.

    The arguments are those of `precision`.
    """
    rows = Predictions(labels, outputs, sample_weight, class_axis, ignore_index)
    return rows.ratio("recall", threshold, average)


def f_score(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
    beta: float = 1.0,
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> float:
    """Return the harmonic mean of `precision` and `recall`. Recall counts `beta` times as much."""
    rows = Predictions(labels, outputs, sample_weight, class_axis, ignore_index)
    return rows.ratio("f_score", threshold, average, float(beta))


def dice(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> float:
    """Return the Dice coefficient of predicted and true masks, which is the F1 score of the pixels.

    All images' pixels are counted together, so it is not a mean of each image's coefficient. The
    arguments are those of `precision`.
    """
    rows = Predictions(labels, outputs, sample_weight, class_axis, ignore_index)
    return rows.ratio("f_score", threshold, average, 1.0)


def iou(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    threshold: float | None = None,
    average: Average = "macro",
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> float:
    """Return the intersection over union (Jaccard index) of a class's predicted and true rows.

    The arguments are those of `precision`.
    """
    rows = Predictions(labels, outputs, sample_weight, class_axis, ignore_index)
    return rows.ratio("iou", threshold, average)


def roc_auc(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    average: Average = "macro",
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> float:
    """Return the area under the ROC curve, each class against the rest, from probabilities."""
    rows = Predictions(labels, outputs, sample_weight, class_axis, ignore_index)
    return rows.curve("roc_auc", average)


def pr_auc(
    labels: ArrayLike,
    outputs: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    average: Average = "macro",
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> float:
    """Return the area under the precision-recall curve, computed as average precision.

    As in `roc_auc`, `outputs` are probabilities, and each class is scored against the rest.
    """
    rows = Predictions(labels, outputs, sample_weight, class_axis, ignore_index)
    return rows.curve("average_precision", average)
