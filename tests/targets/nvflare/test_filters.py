import numpy as np
import pytest
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable

from task_builder.runtime.server.errors import JobError
from task_builder.targets.nvflare.job.filters import ConvertKeptWeights, KeepBaseWeights
from tests.targets.nvflare.jobs import new_context

ENCRYPTED = {MetaKey.PROCESSED_ALGORITHM: "CKKS"}
DIRECTIONS = {"weights_to_diff": DataKind.WEIGHTS, "diff_to_weights": DataKind.WEIGHT_DIFF}


def context_with(base, meta=None):
    context = new_context()
    KeepBaseWeights().process(DXO(DataKind.WEIGHTS, base, meta).to_shareable(), context)
    return context


def convert(direction, dxo, context):
    return from_shareable(ConvertKeptWeights(direction).process(dxo.to_shareable(), context))


def test_it_converts_both_ways_after_training_in_place():
    weights = {"w": np.array([1.0, 2.0]), "scalar": np.array(1.0)}
    context = context_with(weights)
    weights["w"] += [10, 20]
    change = convert("weights_to_diff", DXO(DataKind.WEIGHTS, weights, {"steps": 3}), context)
    assert (change.data_kind, change.meta["steps"]) == (DataKind.WEIGHT_DIFF, 3)
    assert (change.data["w"].tolist(), change.data["scalar"]) == ([10, 20], 0)
    restored = convert("diff_to_weights", change, context)
    assert restored.data_kind == DataKind.WEIGHTS
    assert restored.data["w"].tolist() == weights["w"].tolist() == [11, 22]


@pytest.mark.parametrize(
    ("direction", "kind", "meta"),
    [
        ("weights_to_diff", DataKind.WEIGHTS, ENCRYPTED),
        ("diff_to_weights", DataKind.WEIGHT_DIFF, ENCRYPTED),
        ("weights_to_diff", DataKind.WEIGHT_DIFF, {}),
        ("diff_to_weights", DataKind.WEIGHTS, {}),
        ("weights_to_diff", DataKind.METRICS, {}),
    ],
)
def test_it_leaves_alone_what_is_not_its_to_convert(direction, kind, meta):
    result = convert(direction, DXO(kind, {"w": 5.0}, dict(meta)), context_with({"w": np.array(1.0)}))
    assert (result.data_kind, result.data, result.meta) == (kind, {"w": 5.0}, meta)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "make_context",
    [
        new_context,
        lambda: context_with({"w": np.ones(2)}, ENCRYPTED),
        lambda: context_with({"other": np.ones(2)}),
        lambda: context_with({"w": np.ones(1)}),
    ],
)
def test_it_fails_without_matching_base_weights(direction, make_context):
    with pytest.raises(JobError, match="no base weight"):
        convert(direction, DXO(DIRECTIONS[direction], {"w": np.ones(2)}), make_context())
