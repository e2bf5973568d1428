"""Files of statistics packages, the forms that they export, and mixed encodings read like a clean table."""

import io

import pandas as pd
import pyreadstat
import pytest
from sources.user_tables import get_visible_stays, open_test_dataset, write_tables

from vitimm_core import UserError
from vitimm_core.config.train import TrainConfig
from vitimm_core.sources.preparation import CommandContext, DataSpec, open_data

STAYS_CSV = "stay_id,start,age,sex,died\n007,2024-03-13 08:00,61,Female,1\n7,2024-04-20 20:15,,Male,0\n"
EVENTS_CSV = """stay_id,time,known,variable,value,unit
007,2024-03-13 09:30,,Temperature,37.125,°C
007,2024-03-13 10:00,2024-03-14,Lactate,2.5,mmol/L
7,2024-04-21 00:15,,Temperature,38,°C
7,2024-04-21 01:15,,Temperature,,°C
"""
LABELS = {"sex": {1: "Male", 2: "Female"}, "variable": {10: "Temperature", 20: "Lactate"}}


def describe_dataset(dataset):
    stays = get_visible_stays(dataset)
    return {key: (stay.facts, stay.events.to_csv()) for key, stay in stays.items()}, dataset.labels.to_csv()


def build_typed_frames():
    stays = pd.read_csv(io.StringIO(STAYS_CSV), dtype={"stay_id": str}, parse_dates=["start"])
    events = pd.read_csv(io.StringIO(EVENTS_CSV), dtype={"stay_id": str}, parse_dates=["time", "known"])
    return {"stays": stays, "events": events.assign(known=events["known"].dt.date.where(events["known"].notna(), None))}


@pytest.mark.parametrize("suffix", ["sav", "dta", "xpt", "feather"])
def test_a_file_of_a_statistics_package_reads_like_its_csv_twin(tmp_path, suffix):
    (directory := tmp_path / suffix).mkdir()
    for name, frame in build_typed_frames().items():
        path, labels = directory / f"{name}.{suffix}", {key: LABELS[key] for key in LABELS if key in frame}
        coded = frame.assign(
            **{key: frame[key].map({text: code for code, text in labels[key].items()}) for key in labels}
        )
        column = "age" if name == "stays" else "value"
        if suffix == "sav":  # a code that is declared missing, and one that is only labelled so
            options = {"missing_ranges": {column: [999]}} if name == "stays" else {}
            labels |= {} if options else {column: {999: "Not done"}}
            pyreadstat.write_sav(coded.fillna({column: 999}), path, variable_value_labels=labels, **options)
        elif suffix == "dta":
            coded[column] = coded[column].astype(object).fillna("a")
            pyreadstat.write_dta(coded, path, variable_value_labels=labels, missing_user_values={column: ["a"]})
        elif suffix == "xpt":
            pyreadstat.write_xport(frame, path)
        else:
            frame.to_feather(path)
    expected = describe_dataset(open_test_dataset(tmp_path / "csv", stays=STAYS_CSV, events=EVENTS_CSV))
    assert describe_dataset(open_data(DataSpec(directory))) == expected
    (path := directory / f"events.{suffix}").write_bytes(path.read_bytes()[: -40 if suffix == "xpt" else 200])
    with pytest.raises(UserError, match=rf"events\.{suffix}"):
        open_data(DataSpec(directory))


def test_a_stata_float_has_the_value_that_stata_displays(tmp_path):
    events = pd.DataFrame({"stay_id": "7", "time": [1, 2], "variable": "x", "value": [5.1, None]})
    events.astype({"value": "float32"}).to_stata(write_tables(tmp_path, events=None) / "events.dta", write_index=False)
    assert get_visible_stays(open_data(DataSpec(tmp_path)))["7"].events["value"].tolist() == [5.1]


@pytest.mark.parametrize(("encoding", "options"), [("utf-16", {}), ("cp1252", {"encoding": "cp1252"})])
def test_a_table_in_another_encoding_among_utf8_ones_is_read_rightly(tmp_path, encoding, options):
    stays = STAYS_CSV.replace("Female", "Féminin")
    expected = describe_dataset(open_test_dataset(tmp_path / "clean", stays=stays, events=EVENTS_CSV))
    (write_tables(tmp_path / "mixed", events=EVENTS_CSV) / "stays.csv").write_bytes(stays.encode(encoding))
    assert describe_dataset(open_data(DataSpec(tmp_path / "mixed", options=options))) == expected


def test_the_forms_of_exports_are_read_except_for_a_run_of_format_1(tmp_path):
    cells = ["(3.5)", "3.5-", "Checked", "Unchecked", "#DIV/0!", ".a"]
    events = "stay_id,time,variable,value\n" + "".join(f"7,{index},x,{cell}\n" for index, cell in enumerate(cells))
    dataset = open_test_dataset(
        tmp_path, stays='stay_id,age,died\n="007",#NULL!,Checked\n7,.,Unchecked\n', events=events
    )
    assert get_visible_stays(dataset)["7"].events["value"].tolist() == [-3.5, -3.5, 1, 0]
    assert dataset.stays["stay_id"].tolist() == ["007", "7"] and dataset.stays["age"].isna().all()
    assert next(count for reason, count in dataset.manifest.dropped.items() if "#NULL!" in reason) == 3
    context = CommandContext(config=TrainConfig.from_settings(legacy_timelines=True))
    dataset = open_test_dataset(tmp_path, {"context": context}, events=events)
    assert get_visible_stays(dataset)["7"].events["text"].tolist() == cells


@pytest.mark.parametrize("is_wide", [False, True])
def test_results_that_are_not_numbers_reach_the_events_as_text(tmp_path, is_wide):
    results = {
        "lactate": [">15", "<0.5", "inf"],
        "bp": ["120/80", "100/60", "105/70"],
        "potassium": ["6.8 H", "2.9 L", "5.9 H"],
        "culture_result": ["positive", "negative", "positive"],
        "spo2": ["95%", "100%", "91%"],
        "wbc": ["7.1 10^9/L", "12 10^9/L", "9 10^9/L"],
    }
    events = pd.DataFrame({"stay_id": "7", "time": [1, 2, 3], **results})
    events = events if is_wide else events.melt(["stay_id", "time"])
    stored = get_visible_stays(open_test_dataset(tmp_path, events=events.to_csv(index=False)))["7"].events
    assert stored.drop_duplicates(["variable", "hours"]).groupby("variable")["text"].agg(list).to_dict() == results
