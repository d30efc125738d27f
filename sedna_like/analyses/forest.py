"""The fitted trees that `BoostedTrees` gives, and their file, which is XGBoost's JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import msgspec
import numpy as np

from sedna_like.analyses.fitted import FAMILIES, as_rows, mean_of, scores_of
from sedna_like.storage.records import check_version
from sedna_like.weights.layout import Array

_OBJECTIVES = {
    "gaussian": "reg:squarederror",
    "binomial": "binary:logistic",
    "multinomial": "multi:softprob",
}
_NODE_FIELDS = {
    "inputs": ("split_indices", np.int32),
    "values": ("split_conditions", np.float32),
    "gaps_go_left": ("default_left", np.uint8),
    "lefts": ("left_children", np.int32),
}
"""XGBoost's name for each array of nodes, and its dtype."""
_NO_PARENT = 2**31 - 1
_STEPS_AT_ONCE = 2**18
LARGEST = float(np.finfo(np.float32).max)


def as_float32(x: Array) -> Array:
    """Round inputs as XGBoost does, so that a row takes the same path through a tree in both."""
    rounded: Array = np.clip(x, -LARGEST / 4, LARGEST / 4).astype(np.float32)
    return rounded


@dataclass(frozen=True, eq=False)
class Forest:
    """Predicts with the sum of trees. With more than two classes, the trees take them in turn.

    The trees' nodes are listed in turn. A row goes left if its input is below the node's value.
    """

    family: str
    shape: Array
    """The number of inputs, and the number of scores for each row."""
    sizes: Array
    """The number of nodes in each tree."""
    inputs: Array
    values: Array
    """A split's threshold, or a leaf's part of the score."""
    gaps_go_left: Array
    lefts: Array
    """The place in its tree of a split's left child, which the right one follows. A leaf has -1."""

    @classmethod
    def of(cls, tensors: Mapping[str, Array]) -> Self:
        return cls(FAMILIES[tensors["family"][0]], *(tensors[f.name] for f in fields(cls)[1:]))

    @classmethod
    def of_trees(
        cls, family: str, shape: Sequence[int], trees: Sequence[Mapping[str, Any]]
    ) -> Self:
        """Join trees, each of which has a list for each of XGBoost's names in `_NODE_FIELDS`."""
        nodes = {
            ours: np.array([cell for tree in trees for cell in tree[theirs]], dtype)
            for ours, (theirs, dtype) in _NODE_FIELDS.items()
        }
        sizes = np.array([len(tree["left_children"]) for tree in trees], np.int32)
        return cls(family, np.array(shape, np.int32), sizes, **nodes)

    def tensors(self) -> dict[str, Array]:
        arrays = {each.name: getattr(self, each.name) for each in fields(self)}
        return arrays | {"family": np.array([FAMILIES.index(self.family)], np.int32)}

    def predict(self, data: Any) -> Array:
        x = as_float32(as_rows(data, int(self.shape[0])))
        roots = np.cumsum(self.sizes) - self.sizes
        is_leaf = self.lefts < 0
        lefts = np.where(
            is_leaf, np.arange(len(is_leaf)), self.lefts + np.repeat(roots, self.sizes)
        )
        scores, batch = np.empty((len(x), self.shape[1])), _STEPS_AT_ONCE // len(roots) + 1
        for start in range(0, len(x), batch):
            rows = x[start : start + batch]
            nodes = np.tile(roots, (len(rows), 1))
            while not (has_arrived := is_leaf[nodes]).all():
                cells = np.take_along_axis(rows, self.inputs[nodes], axis=1)
                is_gap_left = np.isnan(cells) & (self.gaps_go_left[nodes] == 1)
                nodes = lefts[nodes] + ~(has_arrived | is_gap_left | (cells < self.values[nodes]))
            leaves = self.values[nodes].reshape(len(rows), -1, self.shape[1])
            scores[start : start + batch] = leaves.sum(axis=1, dtype=np.float64)
        return mean_of(self.family, scores if self.family == "multinomial" else scores[:, 0])

    def evaluate(self, data: Any) -> dict[str, float]:
        x, y = data
        return scores_of(self.family, y, self.predict(x))

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Read a file that `file` has written. Raise `ValueError` if it is not one."""
        try:
            learner = msgspec.json.decode(content)["learner"]
            attributes = learner["attributes"]
            check_version(int(attributes["sedna_like_format_version"]), 1, "The file of trees")
            inputs = msgspec.json.decode(attributes["sedna_like_inputs"])
            family = {name: key for key, name in _OBJECTIVES.items()}[learner["objective"]["name"]]
            shape = len(inputs), max(1, int(learner["learner_model_param"]["num_class"]))
            forest = cls.of_trees(family, shape, learner["gradient_booster"]["model"]["trees"])
        except (LookupError, TypeError, OverflowError) as error:
            raise ValueError("it is not a file of trees that sedna_like has written") from error
        places = np.concatenate([np.arange(size) for size in forest.sizes])
        # Children that follow their parent rule out a loop.
        is_inside = (places < forest.lefts) & (forest.lefts + 1 < forest.sizes.repeat(forest.sizes))
        if not (
            all(getattr(forest, name).shape == places.shape for name in _NODE_FIELDS)
            and (is_inside | (forest.lefts == -1)).all()
            and np.isin(forest.inputs, range(shape[0])).all()
            and np.isfinite(forest.values).all()
            and forest.sizes.all()
            and len(forest.sizes) % shape[1] == 0
        ):
            raise ValueError("its nodes do not form trees")
        return forest

    def file(self, inputs: Sequence[str]) -> bytes:
        """Return the trees as JSON that `xgboost.Booster(model_file=...)` loads.

        It has no statistics of nodes, since other sites could work out rows from them.
        """
        width, outputs = self.shape.tolist()
        classes, count = str(outputs if outputs > 1 else 0), len(self.sizes)
        objective: dict[str, Any] = {"name": _OBJECTIVES[self.family]}
        if outputs > 1:
            objective["softmax_multiclass_param"] = {"num_class": classes}
        else:
            objective["reg_loss_param"] = {"scale_pos_weight": "1"}
        model = {
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(count)},
            "iteration_indptr": list(range(0, count + 1, outputs)),
            "tree_info": [index % outputs for index in range(count)],
            "trees": [self._tree(index, end) for index, end in enumerate(np.cumsum(self.sizes))],
        }
        learner = {
            "attributes": {
                "sedna_like_format_version": "1",
                "sedna_like_inputs": msgspec.json.encode(inputs).decode(),
            },
            "gradient_booster": {"name": "gbtree", "model": model},
            "learner_model_param": {
                # The starting score is in the first trees' leaves, so this stands for a score of 0.
                "base_score": "0.5" if self.family == "binomial" else "0",
                "num_class": classes,
                "num_feature": str(width),
                "num_target": "1",
            },
            "objective": objective,
        }
        return msgspec.json.encode({"learner": learner, "version": [3, 0, 0]})

    def _tree(self, index: int, end: int) -> dict[str, Any]:
        size = int(self.sizes[index])
        own = {name: getattr(self, name)[end - size : end] for name in _NODE_FIELDS}
        lefts, parents = own["lefts"], np.full(size, _NO_PARENT)
        splits = np.flatnonzero(lefts >= 0)
        parents[lefts[splits]] = parents[lefts[splits] + 1] = splits
        sizes = {"num_feature": self.shape[0], "num_nodes": size, "size_leaf_vector": 1}
        return {
            "id": index,
            "tree_param": {"num_deleted": "0"} | {name: str(n) for name, n in sizes.items()},
            **{theirs: own[ours].tolist() for ours, (theirs, _) in _NODE_FIELDS.items()},
            "right_children": np.where(lefts < 0, -1, lefts + 1).tolist(),
            "parents": parents.tolist(),
            "split_type": [0] * size,
            **{name: [0.0] * size for name in ("base_weights", "loss_changes", "sum_hessian")},
            **{f"categories{part}": [] for part in ("", "_nodes", "_segments", "_sizes")},
        }
