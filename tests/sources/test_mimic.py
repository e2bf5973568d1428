import csv
import io
import random

import pytest
from sources.minimal_mimic import REQUIRED_TABLES, write_minimal_mimic, write_text_file
from sources.source_helpers import get_visible_stay, prepare_with_source

from vitimm_core.config.train import TrainConfig
from vitimm_core.errors import UserError
from vitimm_core.sources import mimic
from vitimm_core.sources.readers import published_csv
from vitimm_core.tasks.sample_index import build_sample_index


def prepare_mimic(tmp_path, **rows):
    return prepare_with_source(mimic, write_minimal_mimic(tmp_path / "raw", **rows), tmp_path)


def test_the_real_demo_gives_the_benchmark_cohort(real_data, tmp_path):
    dataset = prepare_with_source(mimic, real_data / "mimic-iv-demo", tmp_path, ecg=real_data / "mimic-iv-ecg-demo")
    stays = dataset.stays.assign(died=dataset.get_column("mortality"))
    eligible_stays = stays[(stays["excluded"] == "") & (stays["end_hours"] >= 48) & ~(stays["outcome_hours"] <= 48)]
    studies = dataset.studies[dataset.studies["hours"].between(0, 48)]
    ecg_stay_count = eligible_stays["stay_id"].isin(studies["stay_id"]).sum()
    assert (len(stays), len(eligible_stays), eligible_stays["subject_id"].nunique(), eligible_stays["died"].sum()) == (
        140,
        54,
        47,
        9,
    )
    assert (ecg_stay_count, studies["path"].nunique()) == (35, 120)
    assert dataset.labels[dataset.manifest.tasks["phenotyping"]].shape == (140, 25)
    assert not dataset.manifest.synthetic


@pytest.mark.parametrize(
    ("subdirectory", "suffix"),
    [("", ".csv.gz"), ("physionet.org/files/mimiciv/3.1", ".csv"), ("mimic-iv-clinical-database-2.2", ".csv")],
)
def test_every_download_layout_gives_the_same_stay(tmp_path, subdirectory, suffix):
    write_minimal_mimic(tmp_path / "raw" / subdirectory, suffix)
    assert mimic.recognise(tmp_path / "raw")
    stay = get_visible_stay(prepare_with_source(mimic, tmp_path / "raw", tmp_path), 31)
    assert stay.facts == {"age": 65, "sex": "female", "ethnicity": "white", "insurance": "Other"}
    assert stay.events[["kind", "variable", "code", "hours", "value"]].to_numpy().tolist() == [
        ["measurement", "Heart Rate", "mimic/220045", 1, 80]
    ]


def test_release_1_0_and_a_resaved_file_read_the_same(tmp_path):
    raw_directory = write_minimal_mimic(tmp_path / "raw")
    (raw_directory / "hosp").rename(raw_directory / "core")
    admissions = (
        REQUIRED_TABLES["hosp/admissions"].replace("race", "ETHNICITY").replace("2155-12-31 20", "2156-01-01T00")
    )
    write_text_file(raw_directory / "core/admissions.csv", "\ufeff" + admissions.replace("\n", "\r\n") + "\r\n\r\n")
    facts = get_visible_stay(prepare_with_source(mimic, raw_directory, tmp_path), 31).facts
    assert (facts["age"], facts["ethnicity"]) == (66, "white")


def test_hospital_expire_flag_is_the_label_and_missing_tables_are_counted(tmp_path):
    dataset = prepare_mimic(tmp_path)
    assert dataset.get_column("mortality").tolist() == [1]
    assert dataset.get_column("shock").isna().all()
    drop_reasons = " ".join(dataset.manifest.dropped)
    assert all(phrase in drop_reasons for phrase in ("the flag decides", "inputevents", "diagnoses_icd"))


def test_late_results_placeholders_and_late_weights_are_not_visible(tmp_path):
    rows = [
        "31,2156-01-02 23:00:00,2156-01-03 02:00:00,220045,81,81,bpm",
        "31,2156-01-03 00:00:00,2156-01-03 00:00:00,220045,82,82,bpm",
        "31,2156-01-03 00:00:01,,220045,83,83,bpm",
        "31,2155-01-01 02:00:00,,220045,84,84,bpm",
        "31,2156-01-01 02:00:00,,220045,999999,999999,bpm",
        "31,2156-01-01 03:00:00,,220739,None,,",
        "31,2156-01-01 04:00:00,2156-01-04 00:00:00,226512,70,70,kg",
    ]
    dataset = prepare_mimic(tmp_path, chartevents=rows)
    by_storetime, by_charttime = get_visible_stay(dataset, 31), get_visible_stay(dataset, 31, known="charttime")
    assert by_storetime.events["value"].dropna().tolist() == [80, 82]
    assert by_storetime.events["text"].tolist() == ["", "None", ""]
    assert by_charttime.events["value"].dropna().tolist() == [80, 70, 81, 82]
    assert (by_storetime.facts.get("weight"), by_charttime.facts["weight"]) == (None, 70)
    assert dataset.manifest.dropped["chartevents rows from over 7 days before the stay"] == 1
    assert get_visible_stay(dataset, 31, hours=49).events["value"].dropna().tolist() == [80, 82, 83]


def test_valid_inputs_are_kept_and_prorated(tmp_path):
    rows = [
        "31,2156-01-02 22:00:00,2156-01-03 06:00:00,221906,8, mg,71,Stopped",
        "31,2155-12-31 23:00:00,2156-01-01 01:00:00,225158,100,ml,70,FinishedRunning",
        "31,2155-12-31 20:00:00,2155-12-31 21:00:00,225158,100,ml,69,FinishedRunning",
        "31,2156-01-01 05:00:00,2156-01-01 06:00:00,221906,8,mg,70, Rewritten",
        "31,2156-01-01 05:00:00,2156-01-01 04:00:00,221906,8,mg,70,Stopped",
        "31,2156-01-01 05:00:00,2156-01-01 06:00:00,221906,0,mg,70,Stopped",
    ]
    stay = get_visible_stay(prepare_mimic(tmp_path, inputevents=rows), 31)
    doses = stay.events.query("kind != 'measurement'")[["kind", "hours", "end_hours", "value", "unit"]]
    assert doses.to_numpy().tolist() == [
        ["input", -4, -3, 100, "ml"],
        ["input", -1, 1, 100, "ml"],
        ["medication", 46, 48, 2, "mg"],
    ]
    assert stay.facts["weight"] == 70


def test_only_diagnoses_of_earlier_admissions_are_visible(tmp_path):
    admissions = [
        "10000001,20,2155-12-20 00:00:00,2155-12-30 00:00:00,,Other,UNKNOWN,0",
        "10000001,22,2157-01-01 00:00:00,2155-01-02 00:00:00,,Other,UNKNOWN,0",
    ]
    codes = ["10000001,20,01882,9", "10000001,20,1882,9", "10000001,21,R6521,10", "10000001,22,I10,10"]
    titles = ['01882,9,"Tuberculosis, miliary"', "1882,10,Another version"]
    dataset = prepare_mimic(tmp_path, admissions=admissions, diagnoses_icd=codes, d_icd_diagnoses=titles)
    diagnoses = get_visible_stay(dataset, 31).events.query("kind == 'diagnosis'")
    assert diagnoses[["code", "variable", "hours"]].to_numpy().tolist() == [
        ["icd9/01882", "Tuberculosis, miliary", -48],
        ["icd9/1882", "icd9/1882", -48],
    ]
    leaked_codes = set(get_visible_stay(dataset, 31, leaked_kinds=("diagnosis",)).events["code"])
    assert "icd10/R6521" in leaked_codes and "icd10/I10" not in leaked_codes
    assert (dataset.get_column("shock")[0], dataset.get_column("essential_hypertension")[0]) == (1, 0)


def test_a_stay_whose_only_result_is_known_after_the_cutoff_is_excluded(tmp_path):
    dataset = prepare_mimic(
        tmp_path,
        icustays=["10000001,22,32,MICU,MICU,2157-01-01 00:00:00,2157-01-05 00:00:00"],
        chartevents=["32,2157-01-02 23:00:00,2157-01-03 02:00:00,220045,81,81,bpm"],
    )
    assert build_sample_index(dataset, TrainConfig.from_settings()).flow[1:] == (("no measurement in the window", 1),)
    for settings in ({"hours": 50}, {"hours": 0, "every": 24}):
        assert build_sample_index(dataset, TrainConfig.from_settings(**settings)).stay_rows.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("suffix", "corrupt", "message"),
    [
        (".csv.gz", lambda data: data[:-12], "truncated"),
        (".csv.gz", lambda data: data[:30] + bytes(20) + data[50:], "damaged"),
        (".csv.gz", lambda data: b"<html>Sign in</html>", "damaged"),
        (".csv", lambda data: data[:-8], "truncated"),
        (".csv", lambda data: b"", "no column stay_id"),
        (".csv", lambda data: data.replace(b"\n", b"\r"), "line ends"),
        (".csv", lambda data: data + b'31,,,1,"open', "never closed"),
        (".csv", lambda data: data + b"31,X,,1,1,1,\n", "'X' in column charttime, row 3"),
        (".csv", lambda data: data + b"31,,,1,1,one,\n", "valuenum"),
        (".csv", lambda data: data + b"31,,,1,80,5,80,bpm\n", "row 3 has more cells"),
    ],
)
def test_the_error_names_a_damaged_table(tmp_path, suffix, corrupt, message):
    table = write_minimal_mimic(tmp_path / "raw", suffix) / f"icu/chartevents{suffix}"
    table.write_bytes(corrupt(table.read_bytes()))
    with pytest.raises(UserError, match=f"chartevents{suffix}: .*{message}"):
        prepare_with_source(mimic, tmp_path / "raw", tmp_path)


def test_the_error_names_a_missing_table_or_several_releases(tmp_path):
    (write_minimal_mimic(tmp_path / "mimiciv/2.2") / "icu/chartevents.csv").unlink()
    with pytest.raises(UserError, match="no icu/chartevents"):
        prepare_with_source(mimic, tmp_path, tmp_path)
    write_minimal_mimic(tmp_path / "mimiciv/3.1")
    with pytest.raises(UserError, match="several releases"):
        prepare_with_source(mimic, tmp_path, tmp_path)


@pytest.mark.parametrize("chunk_bytes", [97, 256, 1000])
def test_quoted_commas_and_line_breaks_are_preserved_across_chunks(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(published_csv, "_CHUNK_BYTES", chunk_bytes)
    rng = random.Random(chunk_bytes)
    texts = ["x" + "".join(rng.choices('a°,"\n ', k=rng.randrange(12))) for _ in range(60)]
    rows = io.StringIO()
    csv.writer(rows).writerows(
        [31, f"2156-01-01 02:{minute:02}:00", "", 1, text, "", ""] for minute, text in enumerate(texts)
    )
    assert get_visible_stay(prepare_mimic(tmp_path, chartevents=[rows.getvalue()]), 31).events["text"].tolist() == [
        "",
        *texts,
    ]


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("_id,", " ID ,").replace(",F,", ", f ,").replace("MICU,MICU", "MICU ,MICU"),
    ],
)
def test_reading_is_invariant_to_separator_case_and_whitespace(tmp_path, transform):
    for table in write_minimal_mimic(tmp_path / "raw").rglob("*.csv"):
        table.write_text(transform(table.read_text()))
    dataset = prepare_with_source(mimic, tmp_path / "raw", tmp_path)
    stay = get_visible_stay(dataset, 31)
    assert (stay.facts["sex"], stay.events["value"].tolist(), dataset.stays["excluded"][0]) == ("female", [80], "")


def test_dotted_and_lower_case_codes_map_to_their_phenotype(tmp_path):
    dataset = prepare_mimic(tmp_path, diagnoses_icd=["10000001,21,r65.21,10", "10000001,21,,10"])
    assert dataset.get_column("shock")[0] == 1
    assert dataset.manifest.dropped["diagnoses with no code, version or admission"] == 1


@pytest.mark.parametrize("code", ["389", "42"])
def test_codes_that_lost_their_leading_zeros_are_refused(tmp_path, code):
    with pytest.raises(UserError, match=f"diagnoses_icd.csv: .*'{code}'.*zeros"):
        prepare_mimic(tmp_path, diagnoses_icd=[f"10000001,21,{code},9"], d_icd_diagnoses=["0389,9,Sepsis"])


def test_unknown_patients_implausible_weights_and_amounts_are_counted(tmp_path):
    dropped = prepare_mimic(
        tmp_path,
        icustays=["10000002,22,32,MICU,MICU,2157-01-01 00:00:00,2157-01-05 00:00:00"],
        chartevents=["31,2156-01-01 04:00:00,,226512,1,1,kg"],
        inputevents=["31,2156-01-01 05:00:00,2156-01-01 06:00:00,221906,NaN,mg,70,Stopped"],
    ).manifest.dropped
    assert dropped["ages and sexes of stays that hosp/patients does not list"] == 1
    assert dropped["outcomes and facts of stays that hosp/admissions does not list"] == 1
    assert dropped["implausible values of the fact 'weight'"] == 1
    assert dropped["inputevents rows with no amount"] == 1
