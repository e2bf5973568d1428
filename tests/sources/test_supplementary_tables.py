import pandas as pd
import pytest
from sources.user_tables import get_visible_stays, open_test_dataset

from vitimm_core import UserError
from vitimm_core.api.arguments import CommandArguments
from vitimm_core.sources.preparation import DataSpec, open_data, prepare_data


def read_split_flag(splits, dataset):
    return CommandArguments.parse(splits=splits).load_splits(dataset)


def test_a_label_table_sets_the_default_task_and_keeps_the_dataset_id(tmp_path):
    base_dataset = open_test_dataset(tmp_path / "data")
    (tmp_path / "l.csv").write_text("Outcomes\n\nRecordID;AKI\n7;1\n8;0\n")
    dataset = open_data(DataSpec(tmp_path / "data", labels=tmp_path / "l.csv"))
    assert dataset.get_column("aki").fillna(-1).tolist() == [-1, 1]
    assert list(dataset.manifest.tasks) == ["aki", "died"]
    assert dataset.manifest.id == base_dataset.manifest.id
    assert dataset.manifest.dropped == {"labels of stays that are not listed": 1}


def test_patient_level_labels_replace_a_column_and_set_the_outcome_time(tmp_path):
    labels = pd.DataFrame({"subject_id": ["p2", "p1"], "Died": [1, 0], "outcome_time": [30, None]})
    dataset = open_test_dataset(tmp_path, {"labels": labels})
    assert dataset.get_column("died").tolist() == [0, 1]
    assert list(dataset.labels) == ["stay_id", "Died"]
    assert dataset.stays["outcome_hours"].fillna(-1).tolist() == [-1, 30]


def test_conflicting_labels_are_refused(tmp_path):
    with pytest.raises(UserError, match="row 3: '7' is listed twice"):
        open_test_dataset(tmp_path, {"labels": pd.DataFrame({"id": ["7"] * 3, "aki": [1, 1, 0]})})


def test_a_study_table_applies_to_prepared_data_and_its_root_can_be_overridden(tmp_path):
    base_dataset = open_test_dataset(tmp_path / "data")
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    (image_directory / "a.png").touch()
    (image_directory / "s.csv").write_text("subject_id,kind,path,time\np2,cxr,a.png,2024-04-20 22:15\n")
    dataset = prepare_data(DataSpec(base_dataset.directory, studies=image_directory / "s.csv"), tmp_path / "out")
    assert get_visible_stays(dataset)["7"].last_study("cxr").hours == 2
    assert open_data(DataSpec(tmp_path / "out")).manifest.id == dataset.manifest.id != base_dataset.manifest.id

    image_directory.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--root studies=DIR"):
        open_data(DataSpec(tmp_path / "out"))
    moved_dataset = open_data(DataSpec(tmp_path / "out", roots={"studies": tmp_path / "moved"}))
    assert get_visible_stays(moved_dataset)["7"].last_study("cxr").path == tmp_path / "moved" / "a.png"
    assert moved_dataset.manifest.id != dataset.manifest.id


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("id,fold\n7,Validation\n007,TRAIN\n", "", ["train", "val"]),
        ("id,a,b\n7,train,held_out\n", ":B", ["", "test"]),
        (",subject_id,fold\n0,p1,tuning\n1,p2,\n", "", ["val", ""]),
    ],
)
def test_splits_are_aligned_with_the_stays(tmp_path, text, column, expected):
    (tmp_path / "splits.csv").write_text(text)
    assert read_split_flag(f"{tmp_path}/splits.csv{column}", open_test_dataset(tmp_path)).tolist() == expected


@pytest.mark.parametrize(
    ("column", "message"), [("", "is ambiguous"), (":bb", "Unknown column"), (":b", "'3' is not a split name")]
)
def test_ambiguous_or_invalid_splits_are_refused(tmp_path, column, message):
    (tmp_path / "splits.csv").write_text("id,a,b\n7,train,3\n")
    with pytest.raises(UserError, match=message):
        read_split_flag(f"{tmp_path}/splits.csv{column}", open_test_dataset(tmp_path))


def test_a_drive_letter_is_not_parsed_as_a_column_separator(tmp_path):
    with pytest.raises(UserError, match=r"^C:\\data\\splits.csv is not a file"):
        read_split_flag(r"C:\data\splits.csv", open_test_dataset(tmp_path))


def test_the_published_physionet_2012_splits_are_read_unchanged(tmp_path, real_data):
    file = real_data / "physionet2012" / "raindrop_splits.csv"
    published = pd.read_csv(file)
    dataset = open_data(DataSpec({"stays": pd.DataFrame({"stay_id": published["RecordID"][::-1]})}))
    assert read_split_flag(f"{file}:split3", dataset).tolist() == published["split3"].fillna("").tolist()[::-1]


def test_a_labels_file_cannot_replace_a_fact(tmp_path):
    dataset = open_test_dataset(tmp_path, {"labels": pd.DataFrame({"stay_id": ["7"], "age": [99], "aki": [1]})})
    assert [stay.facts["age"] for stay in get_visible_stays(dataset).values()] == [61, 45]
    assert next(iter(dataset.manifest.tasks)) == "aki"
    assert dataset.manifest.dropped == {"values of the labels' column 'age', which is not a label": 1}


def test_table_options_and_column_mappings_apply_to_the_split_file(tmp_path):
    (tmp_path / "splits.csv").write_text("Größe,Fall,fold\n1,p1,test\n2,p2,train\n", "utf-16")
    dataset = open_test_dataset(tmp_path / "data")
    arguments = CommandArguments.parse(
        data=dataset.directory, splits=f"{tmp_path}/splits.csv:fold", encoding="utf-16", column=["subject_id=Fall"]
    )
    assert arguments.load_splits(open_data(arguments.build_data_spec(48))).tolist() == ["test", "train"]


def test_a_patient_id_column_is_not_used_as_the_stay_id(tmp_path):
    stays = "stay_id,patient_id\n1,2\n2,1\n"
    labels = pd.DataFrame({"patient_id": [1, 2], "aki": [1, 0]})
    with pytest.raises(UserError, match=r"'patient_id'.*subject_id"):
        open_test_dataset(tmp_path, {"labels": labels}, stays=stays, events=None)
    mapped_dataset = open_test_dataset(
        tmp_path, {"labels": labels, "columns": {"subject_id": "patient_id"}}, stays=stays, events=None
    )
    assert mapped_dataset.get_column("aki").tolist() == [0, 1]
    dataset_without_patients = open_test_dataset(tmp_path, {"labels": labels}, stays="stay_id\n1\n2\n", events=None)
    assert dataset_without_patients.get_column("aki").tolist() == [1, 0]


@pytest.mark.parametrize(("table", "role"), [("studies", "known"), ("labels", "outcome_time")])
def test_a_mistyped_time_column_is_refused_over_prepared_data(tmp_path, table, role):
    frame = pd.DataFrame({"stay_id": ["7"], "kind": "note", "text": "late", "time": 1, "signed": 60})
    with pytest.raises(UserError, match="no column 'singed'"):
        open_data(DataSpec(open_test_dataset(tmp_path).directory, columns={role: "singed"}, **{table: frame}))
