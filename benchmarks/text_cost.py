"""What fine-tuning DistilBERT on three sites costs, beside a bare loop of transformers and peft.

    PYTHONPATH=. python benchmarks/text_cost.py FOLDER

FOLDER holds the reviews that text_accuracy.py describes. Both run as three processes at once, with
one thread each and the same batches. It prints the bytes on the links and in the store, the peak
memory, and the time of a round. It needs Linux.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

BASE = "distilbert/distilbert-base-uncased"
SITES = ("amazon", "imdb", "yelp")
BATCH_SIZE = 32
ESTIMATOR = f"""\
from sedna_like.text import TextClassifier


class Model(TextClassifier):
    pretrained = {BASE!r}
"""


def bare_loop(file, rounds):
    """Train as a job does, with nothing of sedna_like. Print the seconds of each later round."""
    import peft
    import torch
    import transformers

    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    rows.sort(key=lambda row: len(tokenizer(row["text"]).input_ids))
    base = transformers.AutoModelForSequenceClassification.from_pretrained(BASE)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules="all-linear")
    model, seconds = peft.get_peft_model(base, config).train(), []
    for round in range(1, rounds + 1):
        began = time.perf_counter()
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.requires_grad_(("lora_B" in name) == round % 2)
        optimizer = torch.optim.Adam(each for each in model.parameters() if each.requires_grad)
        for start in range(0, len(rows), BATCH_SIZE):
            batch = rows[start : start + BATCH_SIZE]
            inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
            labels = torch.tensor([int(row["mood"] == "positive") for row in batch])
            model(**inputs, labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    print(json.dumps(seconds[1:]))


def peaks_of(processes):
    """Wait for the processes, and return the peak resident memory of each, in MB."""
    peaks = [0.0] * len(processes)
    while any(process.popen.poll() is None for process in processes):
        for index, process in enumerate(processes):
            # Not wait4's figure, which starts at what the parent held when it forked.
            status = Path(f"/proc/{process.popen.pid}/status")
            for line in status.read_text().splitlines() if process.popen.poll() is None else ():
                if line.startswith("VmHWM"):
                    peaks[index] = int(line.split()[1]) * 1024 / 1e6
        time.sleep(0.1)
    for process in processes:
        process.wait()
    return peaks


def main(reviews, rows, rounds):
    from sedna_like import Checkpoints
    from tests.support.processes import COMMAND, Process
    from tests.support.relay import DOWN, UP, Relay
    from tests.support.waiting import free_address

    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder, choose, address = Path(temporary), random.Random(0), free_address()

        def start(*command):
            process = Process(
                command, folder, {"OMP_NUM_THREADS": "1", "XDG_STATE_HOME": temporary}
            )
            stack.callback(process.kill)
            return process

        (folder / "model.py").write_text(ESTIMATOR)
        for site in SITES:
            with Path(reviews, f"{site}.csv").open(newline="", encoding="utf-8") as file:
                lines = map(json.dumps, choose.sample([*csv.DictReader(file)], rows))
            (folder / f"{site}.jsonl").write_text("\n".join(lines))

        script = [sys.executable, Path(__file__).absolute(), "--rounds", rounds]
        bare = [start(*script, "--bare", f"{site}.jsonl") for site in SITES]
        bare_peak = max(peaks_of(bare))
        timings = [json.loads(each.output.splitlines()[-1]) for each in bare]
        bare_round = sum(map(max, zip(*timings, strict=True))) / (rounds - 1)

        job = ["--job", "cost"]
        cloud = start(
            *COMMAND, "aggregator", *job, "--listen", address, "--workers=3", f"--rounds={rounds}"
        )
        links = [stack.enter_context(Relay(address)) for _ in SITES]
        worker = [*COMMAND, "worker", *job, "--estimator=model.py:Model", "--text=text"]
        worker += ["--label=mood", "--param", f"batch_size={BATCH_SIZE}"]
        workers = [
            start(
                *worker,
                "--name",
                site,
                "--train-data",
                f"{site}.jsonl",
                "--aggregator",
                link.address,
            )
            for site, link in zip(SITES, links, strict=True)
        ]
        cloud_peak, *worker_peaks = peaks_of([cloud, *workers])

        stored = [Checkpoints(folder / "checkpoints", "cost").load(n) for n in (1, rounds)]
        size = sum(tensor.nbytes for tensor in stored[0].weights)
        job_round = (stored[1].closed_at - stored[0].closed_at).total_seconds() / (rounds - 1)
        files = [file for file in (folder / "checkpoints").rglob("*") if file.is_file()]
        by_round = [
            sum(f.stat().st_size for f in files if f.name.startswith(f"{n:08d}"))
            for n in range(rounds + 1)
        ]
        # The first site gives the starting model, and so need not download it.
        up = max(link.carried[UP] / (rounds + (link is links[0])) for link in links)
        down = max(link.carried[DOWN] / (rounds + (link is not links[0])) for link in links)

    print(f"The trainable tensors: {size / 1e6:.2f} MB")
    print(f"A round on a link: {up / size:.3f}x up, {down / size:.3f}x down, joining included")
    print(f"The largest round in the store: {max(by_round) / size:.3f}x")
    peak = max(worker_peaks)
    print(f"A worker's peak: {peak:.0f} MB, {peak / bare_peak:.2f}x the bare {bare_peak:.0f} MB")
    print(f"The aggregator's peak: {cloud_peak:.0f} MB")
    print(f"A round: {job_round:.1f} s, {job_round / bare_round:.2f}x the bare {bare_round:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", metavar="FOLDER")
    parser.add_argument("--rows", type=int, default=64, help="of each site")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bare", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        bare_loop(options.reviews, options.rounds)
    else:
        main(options.reviews, options.rows, options.rounds)
