import pytest
from sources.source_helpers import get_visible_stay, prepare_with_source

from vitimm_core.errors import BadFile, UserError
from vitimm_core.sources import physionet2012

OUTCOMES = "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n7,16,-1,8,5,1\n9,6,1,5,-1,0\n"
RECORD = """Time,Parameter,Value
00:00,RecordID,7
00:00,HR,80
00:00,Age,54
00:00,Gender,0
00:00,Height,462.3
00:00,ICUType,4
00:00,Weight,70
01:30,DiasABP,-1
10:45,,1.9
12:00,Weight,-1
24:00,Weight,72
48:00,WBC,1.2e+01
"""


def write_records(tmp_path, **records):
    """Write each of `records` to set-b. The keyword `s7` gives the file `7.txt`."""
    (tmp_path / "raw/set-b").mkdir(parents=True)
    for name, text in records.items():
        (tmp_path / f"raw/set-b/{name[1:]}.txt").write_bytes(text.encode())
    return tmp_path / "raw"


@pytest.mark.parametrize("text", [RECORD, RECORD.replace("\n", "\r\n"), RECORD.strip(), RECORD + "\n\n"])
def test_one_set_with_no_outcomes_gives_facts_and_series(tmp_path, text):
    raw_directory = write_records(tmp_path, s6=text, s7=text, s8="Time,Parameter,Value\n")
    assert physionet2012.recognise(raw_directory) and not physionet2012.recognise(tmp_path)
    dataset = prepare_with_source(physionet2012, raw_directory, tmp_path)
    stay = get_visible_stay(dataset, 7)
    assert stay.facts == {"age": 54, "sex": "female", "weight": 70, "icu_type": "surgical"}
    assert stay.events[["variable", "hours", "value", "unit"]].to_numpy().tolist() == [
        ["HR", 0, 80, "bpm"],
        ["Weight", 0, 70, "kg"],
        ["Weight", 24, 72, "kg"],
        ["WBC", 48, 12, "cells/nL"],
    ]
    assert get_visible_stay(dataset, 8).events.empty
    assert dataset.manifest.tasks == {}
    assert dataset.manifest.dropped == {
        "rows with no parameter name": 2,
        "values marked as missing (-1)": 4,
        "implausible heights at admission": 2,
    }


@pytest.mark.parametrize("text", [RECORD + "47:1", RECORD + "X,HR,3\n", RECORD + "01:00,HR,3,5\n", "", "<html>"])
def test_the_error_names_a_damaged_record(tmp_path, text):
    with pytest.raises(BadFile, match=r"8\.txt"):
        prepare_with_source(physionet2012, write_records(tmp_path, s7=RECORD, s8=text), tmp_path)


def test_the_real_set_a_has_its_published_deaths(real_data, tmp_path):
    dataset = prepare_with_source(physionet2012, real_data / "physionet2012/set-a", tmp_path)
    assert len(dataset.stays) == 4000
    assert dataset.get_column("mortality").sum() == 554
    assert dataset.fact_names == ["age", "sex", "height", "weight", "icu_type"]
    assert get_visible_stay(dataset, 132539).events["variable"].nunique() > 10


@pytest.mark.parametrize(
    "text",
    [
        RECORD.replace(",HR,", ", hr ,").replace("Age", "AGE") + "  \n",
        RECORD.replace(",", ";").replace(".", ","),
        "Record 7\n\n" + RECORD.lower().replace("\n", "\r"),
    ],
)
def test_a_resaved_record_reads_like_the_published_one(tmp_path, text):
    dataset = prepare_with_source(physionet2012, write_records(tmp_path, s6=RECORD, s7=text), tmp_path)
    published, resaved = get_visible_stay(dataset, 6), get_visible_stay(dataset, 7)
    assert resaved.facts == published.facts and resaved.events.equals(published.events)


def test_a_copied_record_file_is_refused(tmp_path):
    with pytest.raises(BadFile, match=r"7 \(1\)\.txt"):
        prepare_with_source(physionet2012, write_records(tmp_path, s7=RECORD, **{"s7 (1)": RECORD}), tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        OUTCOMES,
        OUTCOMES.replace("1\n", "1,\n").replace("0\n", "0,\n"),
        "Outcomes\n" + OUTCOMES.upper().replace(",", ";").replace("\n7", "\n7.0"),
    ],
)
def test_resaved_outcomes_are_joined_to_stays_and_unmatched_ones_are_counted(tmp_path, text):
    raw_directory = write_records(tmp_path, s7=RECORD, s8=RECORD)
    (raw_directory / "Outcomes-b.txt").write_text(text)
    dataset = prepare_with_source(physionet2012, raw_directory, tmp_path)
    assert dataset.get_column("mortality").fillna(-9).tolist() == [1, -9]
    assert dataset.get_column("sofa").isna().all() and dataset.get_column("saps_i")[0] == 16
    assert dataset.manifest.dropped["outcomes of stays that have no record"] == 1


@pytest.mark.parametrize("text", [OUTCOMES[:-6], OUTCOMES + "7,16,-1,8,5,0\n", OUTCOMES.replace(",1\n", ",x\n")])
def test_the_error_names_truncated_or_conflicting_outcomes(tmp_path, text):
    raw_directory = write_records(tmp_path, s7=RECORD)
    (raw_directory / "Outcomes-b.txt").write_text(text)
    with pytest.raises(UserError, match=r"Outcomes-b\.txt"):
        prepare_with_source(physionet2012, raw_directory, tmp_path)
