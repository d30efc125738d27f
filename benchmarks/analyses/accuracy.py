"""The trees' AUC beside pooled XGBoost's, and the C-index of Cox on TCGA-BRCA.

    PYTHONPATH=. python benchmarks/analyses/accuracy.py [FOLDER]

FOLDER holds FLamby's brca.csv, and its split.csv with the column fold2. The trees' data sets come
with statsmodels and scikit-learn. Both libraries get the same trees, depth and learning rate.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from sklearn import datasets
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from xgboost import XGBClassifier

from sedna_like import simulate
from sedna_like.analyses import BoostedTrees, Cox
from sedna_like.analyses.fitted import concordance
from sedna_like.analyses.forest import Forest
from sedna_like.cli.output import print_table
from tests.analyses.driver import run

FOLDS, SITES = 5, 4


def data_sets() -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    for name, label in (("randhie", "mdvis"), ("fair", "affairs")):
        frame = getattr(sm.datasets, name).load_pandas().data
        yield (
            f"{name}, {label} above 0",
            frame.drop(columns=label),
            (frame[label] > 0).to_numpy(int),
        )
    x, y = datasets.load_breast_cancer(return_X_y=True, as_frame=True)
    yield "breast cancer", x, y.to_numpy()
    gaps = np.random.default_rng(0).random(x.shape) < 0.3
    yield "breast cancer, 30% gaps", x.mask(gaps), y.to_numpy()


def compare_trees() -> Iterator[list[str]]:
    trees = BoostedTrees()
    same = {"n_estimators": trees.trees, "max_depth": trees.depth, "eta": trees.learning_rate}
    for name, x, y in data_sets():
        scores = []
        for train, test in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(x, y):
            sites = [(x.iloc[rows], y[rows]) for rows in np.array_split(train, SITES)]
            results = run(trees, sites, min_count=3), run(BoostedTrees(min_leaf=1), sites)
            ours = [Forest.of(each.tensors).predict(x.iloc[test]) for each in results]
            model = XGBClassifier(n_jobs=1, **same).fit(x.iloc[train], y[train])
            theirs = model.predict_proba(x.iloc[test])[:, 1]
            scores.append([roc_auc_score(y[test], each) for each in (theirs, *ours)])
        theirs, *ours = np.mean(scores, axis=0)
        yield [name, f"{len(y):,}", f"{theirs:.4f}", *(f"{each - theirs:+.4f}" for each in ours)]


def score_cox(folder: Path) -> Iterator[list[str]]:
    frame = pd.read_csv(folder / "brca.csv").merge(pd.read_csv(folder / "split.csv"))
    inputs = frame.columns.drop(["pid", "fold", "fold2", "T", "E"])
    train, valid = (
        {name[-1]: (own[inputs], own[["T", "E"]]) for name, own in part.groupby("fold2")}
        for part in (frame[frame.fold == "train"], frame[frame.fold == "test"])
    )
    test = frame[frame.fold == "test"]
    for ridge in (0.01, 0.1):
        with tempfile.TemporaryDirectory() as store:
            result = simulate(Cox(ridge=ridge), train, valid, job="brca", store=store, processes=1)
        risks = test[inputs] @ result.table.coef.fillna(0)
        overall = concordance(test["T"].to_numpy(), test.E.to_numpy() == 1, risks.to_numpy())
        yield [str(ridge), f"{overall:.3f}", f"{result.eval_metrics['concordance']:.3f}"]


if __name__ == "__main__":
    if sys.argv[1:]:
        print_table(("Ridge", "All test pairs", "Within sites"), list(score_cox(Path(sys.argv[1]))))
    header = f"Mean AUC of {FOLDS} folds", "Rows", "XGBoost", "Ours, by default", "With min_leaf=1"
    print_table(header, list(compare_trees()))
