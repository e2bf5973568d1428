import numpy as np
import pandas as pd
import pytest

from vitimm_core import UserError
from vitimm_core.tasks import infer_task
from vitimm_core.tasks.splits import assign_splits


def test_splits_are_72_8_20_and_stable_when_patients_are_added():
    patients = pd.Series(np.random.default_rng(0).integers(0, 20_000, 30_000).astype(str))
    splits = assign_splits(patients, None)
    fractions = splits.value_counts(normalize=True)
    assert fractions[["train", "val", "test"]].tolist() == pytest.approx([0.72, 0.08, 0.2], abs=0.01)
    assert (splits.groupby(patients).nunique() == 1).all()
    assert assign_splits(patients[:500], None).equals(splits[:500])


@pytest.mark.parametrize("patient_count", range(13, 40))
def test_few_patients_fill_every_split(patient_count):
    assert set(assign_splits(pd.Series(range(patient_count)).astype(str), None)) == {"train", "val", "test"}


def test_patient_in_two_splits_is_refused():
    with pytest.raises(UserError, match="patient p is in train and test"):
        assign_splits(pd.Series(["p", "q", "p"]), pd.Series(["train", "val", "test"]))


def test_validation_split_is_taken_from_training_if_none_is_assigned():
    user_splits = pd.Series(["train"] * 50 + ["test"] * 10 + [""])
    counts = assign_splits(pd.Series(range(61)).astype(str), user_splits).value_counts()
    assert counts.to_dict() == {"train": 45, "test": 10, "val": 5, "": 1}


@pytest.mark.parametrize(
    "values", [[1, 0, None], [1.0, 0.0, np.nan], [True, False, None], ["Yes", " no", ""], ["TRUE", "false", "NA"]]
)
def test_binary_label_is_parsed_in_each_spelling(values):
    labels = pd.DataFrame({"died": values})
    task = infer_task(labels)
    assert task.kind == "binary"
    np.testing.assert_array_equal(task.encode_targets(labels), [[1], [0], [np.nan]])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 0, -1], "If -1 means unknown"),
        (["1", "0", "maybe"], "holds 'maybe'"),
        (["yes", "no", "yse"], "holds 'yse'"),
        ([None, None], "empty for every stay"),
    ],
)
def test_ambiguous_label_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        infer_task(pd.DataFrame({"died": values}))


def test_label_kind_overrides_the_inferred_type():
    labels = pd.DataFrame({"score": [0, 2, 10, 2]})
    assert infer_task(labels).classes == ["0", "2", "10"]
    assert infer_task(labels, "regression").encode_targets(labels).ravel().tolist() == [0, 2, 10, 2]
