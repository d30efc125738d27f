"""The command `predict`, which prints a model's predictions for the rows of a file."""

from contextlib import ExitStack
from typing import Annotated

from sedna_like.cli.flags import Flags
from sedna_like.errors import InputError
from sedna_like.loading import load_object
from sedna_like.settings.checks import check_threshold
from sedna_like.settings.peers import DEFAULT_MODELS
from sedna_like.settings.reading import ReadingSettings


def predict(
    file: str,
    /,
    *,
    server: str | None = None,
    model: str | None = None,
    models: str = DEFAULT_MODELS,
    estimator: str | None = None,
    threshold: float | None = None,
    timeout: float = 60,
    tls_dir: str | None = None,
    insecure: bool = False,
    reading: Annotated[ReadingSettings, Flags] = ReadingSettings(),  # noqa: B008
    json: bool = False,
    output: str | None = None,
) -> None:
    """Print a model's output and predicted class for each row of a file.

    The model either runs on an inference server (--server) or is loaded here (--model).

    Args:
        file: A table, an .npz file, a folder of images, or an index file that lists images and
            their labels. Give a path or an s3:// URL.
        server: HOST:PORT of the `sedna-like serve` to ask.
        model: A model to run on this machine: a stored version as NAME[@VERSION], a model file, or
            STORE/JOB[@ROUND], which is the job's checkpoint store, its name and optionally a round.
        models: The model store: a folder, file:// or s3://bucket/prefix.
        estimator: The estimator class to load the weights into, as file.py:Name. A Keras file needs
            none.
        threshold: Predict a class when its score is above this value. With two classes, it applies
            to the second class's score. By default the highest score wins, and a single probability
            must be above 0.5.
        timeout: Seconds to wait for each request to the server.
        tls_dir: A folder with ca.crt, tls.crt and tls.key, for mutual TLS.
        insecure: Allow unencrypted connections to other machines.
        json: Print JSON.
        output: A .csv or .parquet file to write the answers to, instead of printing them.
    """
    from sedna_like import inference
    from sedna_like.catalog.references import open_model
    from sedna_like.cli.predictions import writer_for
    from sedna_like.inference.answers import answers_for
    from sedna_like.models import Model
    from sedna_like.models.formats import load_model

    check_threshold(threshold)
    write = writer_for(file, output, json=json)
    with ExitStack() as stack:
        asked: Model | inference.InferenceClient
        if server is not None and model is None:
            client = inference.InferenceClient(
                server, timeout=timeout, tls_dir=tls_dir, insecure=insecure
            )
            asked = stack.enter_context(client)
        elif model is not None and server is None:
            recipe = load_object(estimator) if estimator else None
            asked = load_model(open_model(model, models), recipe)
        else:
            raise InputError("Which model is to answer? Give either --server or --model.")
        write(stack.enter_context(answers_for(file, asked, reading, threshold)))
