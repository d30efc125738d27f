"""`predict` and `evaluate` beside pandas, ONNX Runtime and scikit-learn, as whole processes."""

from pathlib import Path

from _programs import SCALE, command, compared, folder, write_table
from serving import onnx_model

from sedna_like.data import Schema
from sedna_like.models import ModelStore

SCHEMA = Schema(
    columns=tuple(f"c{n}" for n in range(20)),
    classes=("0", "1", "2"),
    takes_class_numbers=True,
    mean=(0.1,) * 20,
    deviation=(2,) * 20,
)
OUTPUTS = """
import onnxruntime, pandas
frame = pandas.read_csv("rows.csv")
y = frame.pop("y")
x = (frame.to_numpy("float32") - 0.1) / 2
[outputs] = onnxruntime.InferenceSession("m.onnx").run(None, {"x": x})
"""
ANSWERS = f"""{OUTPUTS}
import sys
answers = pandas.DataFrame(outputs).add_prefix("output_").assign(row=frame.index + 1, version=1)
answers["class"] = pandas.Categorical.from_codes(outputs.argmax(axis=1), ["0", "1", "2"])
"""
FORMS = {
    "": "answers.to_csv(sys.stdout, sep=' ', index=False)",
    " --json": "answers.to_json(sys.stdout, orient='records', indent=2)",
    " --output a.csv": "answers.to_csv('a.csv', index=False)",
    " --output a.parquet": "answers.to_parquet('a.parquet')",
}
SCORES = f"""{OUTPUTS}
from sklearn import metrics
print(metrics.classification_report(y, outputs.argmax(axis=1), zero_division=0))
print(metrics.roc_auc_score(y, outputs, multi_class="ovr"), metrics.log_loss(y, outputs))
"""
IN_PYTHON = """
from sedna_like.data import load
from sedna_like.models import ModelStore
ModelStore("models").get("m").predict(load("rows.csv", label="y"))
"""


def cases():
    with folder() as place:
        (file := Path(place, "m.onnx")).write_bytes(onnx_model(False).SerializeToString())
        ModelStore(Path(place, "models")).put("m", file, schema=SCHEMA)
        for rows in (100, int(1_000_000 * SCALE)):
            write_table(Path(place, "rows.csv"), rows, 20)
            size, peer = f"{rows:,} rows", "beside pandas and ONNX Runtime"
            for flags in FORMS if rows > 100 else [""]:
                programs = command(f"predict rows.csv --model m{flags}"), ANSWERS + FORMS[flags]
                name, with_memory = f"`predict{flags}`, {peer}", rows > 100 and not flags
                yield from compared(name, size, *programs, place, with_memory=with_memory)
            yield from compared(f"`Model.predict`, {peer}", size, IN_PYTHON, OUTPUTS, place)
            ours = command("evaluate rows.csv --label y --model m")
            yield from compared("`evaluate`, beside scikit-learn", size, ours, SCORES, place)
