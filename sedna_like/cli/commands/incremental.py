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
    """Fine-tune a stored model on new data, and promote it if it is better. Safe to repeat.

    Args:
        model: The alias to improve, as NAME@ALIAS or MODELS/NAME@ALIAS.
        new_data: Labelled data that grows: a file, or a folder of files.
        models: The model store: a folder, file:// or s3://bucket/prefix.
        estimator: The class that the weights are for, as file.py:Name. A Keras file needs none.
        old_data: Earlier data to mix in, so that the model does not forget it.
        valid_data: Data on which both models are compared. By default, a fifth of the new.
            Rows that equal one of these are left out of training.
        metric: The metric of evaluate() that decides, such as max:accuracy or min:loss.
        min_gain: The margin by which the new model must beat the old one on the metric.
        require: A condition that it must meet too, such as 'accuracy>=0.9' or 'recall/*>=base'.
            A candidate that loses a class is rejected, unless a condition bounds its recall.
        min_samples: Do nothing until this many rows have arrived since the last candidate.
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
    """Move the inputs that an edge's model was unsure of (hard examples) to files, to label them.

    Args:
        examples: The file of a HardExamples. The edge may go on running.
        output: A new .npz file, which gets the arrays x, output, time, version and id. Or, for
            images, a folder, which gets CLASS/NAME.png by the class that each was given.
    """
    from sedna_like.incremental import HardExamples

    if not Path(examples).expanduser().is_file():
        raise InputError(f"There is no file {examples}. Give the path that the edge keeps them at.")
    with HardExamples(examples) as kept:
        count = kept.take(output)
    print(f"Moved {count} examples to {output}." if count else "There are no examples.")
