"""The command `incremental`, which retrains a stored model, and its subcommand `take`."""

from pathlib import Path
from typing import Annotated

from cyclopts import App

from sedna_like.cli.flags import Flags, Pairs, parse_pairs
from sedna_like.cli.output import print_json, print_table
from sedna_like.errors import InputError, printable
from sedna_like.loading import load_object
from sedna_like.settings.peers import DEFAULT_MODELS
from sedna_like.settings.reading import ReadingSettings

incremental = App(name="incremental")

_VERDICTS = {
    "waiting": (
        "Waiting: there are {new_samples} new samples, of the {needed} needed. "
        "To train on the data as it is, give --min-samples 0."
    ),
    "promoted": "Promoted: {model} is now version {candidate}.",
    "rejected": "Not promoted: version {candidate} does not beat version {base}.",
    "overtaken": "Not promoted: {model} was moved while version {candidate} was trained.",
}


@incremental.default
def step(
    *,
    model: str,
    new_data: str,
    models: str = DEFAULT_MODELS,
    estimator: str | None = None,
    old_data: str | None = None,
    valid_data: str | None = None,
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    metric: str = "max:accuracy",
    min_gain: float = 0.0,
    require: tuple[str, ...] = (),
    min_samples: int = 100,
    param: Pairs = (),
    json: bool = False,
) -> None:
    """Fine-tune a stored model on new data, and point its alias at the result if that is better.

    The command is safe to interrupt and to run again.

    Args:
        model: The model alias to improve, as NAME@ALIAS, or as MODELS/NAME@ALIAS where MODELS is
            the model store's location.
        new_data: A labelled file, or a folder of such files, to which rows are added over time.
        models: The model store: a folder, file:// or s3://bucket/prefix.
        estimator: The estimator class to load the weights into, as file.py:Name. A Keras file needs
            none.
        old_data: Earlier data to mix in, so that the model does not forget it.
        valid_data: The data on which the old and the new model are compared. By default, a fifth of
            the new data. Rows that equal a validation row are left out of training.
        metric: The metric of evaluate() by which the models are compared, such as max:accuracy or
            min:loss.
        min_gain: The margin by which the new model must beat the old one on the metric.
        require: A further condition for the new model, such as 'accuracy>=0.9' or 'recall/*>=base',
            where base is the old model's value. The new model is also rejected if it gets right
            under half of a class's rows that the old model got right, unless a condition sets a
            limit on that class's recall.
        min_samples: Do nothing until this many new rows have arrived since the last retraining.
        param: A hyperparameter for the estimator's train(). May be repeated.
        json: Print the outcome as JSON.
    """
    from sedna_like.incremental import retrain

    outcome = retrain(
        model,
        new_data,
        models=models,
        estimator=load_object(estimator) if estimator else None,
        old_data=old_data,
        valid_data=valid_data,
        metric=metric,
        min_gain=min_gain,
        require=require,
        min_samples=min_samples,
        hyperparameters=parse_pairs(param, "--param"),
        reading=vars(reading),
    )
    if json:
        print_json(outcome)
        return
    if outcome.candidate is not None:
        after = outcome.candidate_metrics
        print_table(
            ("Held out", f"Version {outcome.base}", f"Version {outcome.candidate}"),
            (
                (printable(name), f"{value:.4g}", f"{after.get(name, float('nan')):.4g}")
                for name, value in outcome.base_metrics.items()
            ),
        )
    if outcome.unmet:
        print(f"Not promoted: version {outcome.candidate}'s {', and its '.join(outcome.unmet)}.")
    else:
        print(_VERDICTS[outcome.status].format(model=model, needed=min_samples, **vars(outcome)))


@incremental.command
def take(examples: str, output: str, /) -> None:
    """Export the inputs that an edge's model was unsure of (hard examples) to files for labelling.

    The exported examples are removed from the edge's database.

    Args:
        examples: The SQLite file in which `HardExamples` collects them. The edge may keep running.
        output: A new .npz file, which gets the arrays x, output, time, version and id. For images
            it may be a folder, which gets one file CLASS/NAME.png each, by predicted class.
    """
    from sedna_like.incremental import HardExamples

    if not Path(examples).expanduser().is_file():
        raise InputError(f"There is no file {examples}. Give the path that the edge keeps them at.")
    with HardExamples(examples) as kept:
        count = kept.take(output)
    print(f"Moved {count} examples to {output}." if count else "There are no examples.")
