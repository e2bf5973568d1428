"""SOFA, AKI and sepsis on the eICU demo, against ricu and YAIB: `python -m benchmarks.outcome_definitions [PREPARED]`.

Each table starts with this project's definition. Each further row also adopts one convention of the reference, so the
gain in agreement is the share of the difference that this convention causes. PREPARED is the demo, if already prepared.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

import vitimm_core
from benchmarks.common import require_dataset_directory
from vitimm_core.config.train import TrainConfig
from vitimm_core.data.cohort import Cohort
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.sources.eicu.drugs import MAX_RATE_HOURS
from vitimm_core.tasks.outcomes import kdigo, sepsis, sofa
from vitimm_core.tasks.outcomes.records import Timelines, iter_timelines
from vitimm_core.tasks.outcomes.time_search import (
    drop_earlier_episodes,
    find_first_hours,
    find_last_values,
)
from vitimm_core.tasks.study import select_study_samples

type Variants = Iterator[tuple[str, pd.DataFrame]]

ORGANS = ("respiration", "coagulation", "liver", "circulation", "nervous system", "kidneys")
ASSUMED_MCG_PER_ML = {"norepinephrine": 32, "epinephrine": 40, "dopamine": 1600, "dobutamine": 2000}
OURS = "this project"
YAIB_LABEL_HOURS, YAIB_MAX_HOURS = 6, 168


@dataclass
class Demo:
    dataset: PreparedDataset
    timelines: Timelines
    """Of all stays."""

    @classmethod
    def from_dataset(cls, dataset: PreparedDataset) -> "Demo":
        rows, antibiotics = np.arange(len(dataset.stays)), dataset.concept_matcher.vocabulary.list_drugs("antibiotic")
        blocks = list(iter_timelines(dataset, rows, [*sofa.SOFA_CONCEPTS, *antibiotics, "culture"]))
        records = pd.concat([block.records for block in blocks], ignore_index=True)
        records = records.astype(dict.fromkeys(["variable", "concept", "unit"], "category"))
        return cls(dataset, replace(blocks[-1], rows=rows, records=records))

    def find_rows(self, stay_ids: pd.Series) -> np.ndarray:
        return pd.Index(self.dataset.stays["stay_id"]).get_indexer(stay_ids.astype(str))

    def read_raw_table(self, name: str, offset_column: str, *columns: str) -> pd.DataFrame:
        path = require_dataset_directory("eicu-demo") / f"{name}.csv.gz"
        table = pd.read_csv(path, usecols=["patientunitstayid", offset_column, *columns], low_memory=False)
        table = table.assign(stay=self.find_rows(table["patientunitstayid"]), hours=table[offset_column] / 60)
        return table.sort_values(["stay", "hours"], ignore_index=True)

    def score_organ(self, organ: str, records: pd.DataFrame) -> pd.DataFrame:
        return sofa.score_organs(replace(self.timelines, records=records))[organ]

    def read_ricu_output(self, name: str) -> pd.DataFrame:
        """Return `stay`, `hours` and the other columns of one of ricu's outputs."""
        table = pd.read_csv(require_dataset_directory("yaib-ricu") / "ricu-output" / f"eicu_demo_{name}.csv").fillna(0)
        table = table.rename(columns={table.columns[1]: "hours"})
        return table.assign(stay=self.find_rows(table.pop("patientunitstayid"))).sort_values(["stay", "hours"])


def aggregate_by_hour(records: pd.DataFrame, function: str) -> pd.DataFrame:
    hourly = records.assign(hours=np.floor(records["hours"])).groupby(["stay", "hours"], as_index=False)["value"]
    return hourly.agg(function).assign(end_hours=np.nan)


def build_findings(records: pd.DataFrame, scores: np.ndarray) -> pd.DataFrame:
    return records[["stay", "hours"]].assign(end_hours=records["hours"], score=scores)


def read_ricu_urine(demo: Demo) -> pd.DataFrame:
    urine = demo.timelines.select_values("urine_output")
    is_listed = urine["variable"].str.contains("^Urine$|^URINE CATHETER$|(?i:catheter.+output|output.+catheter)")
    return aggregate_by_hour(urine[is_listed & (urine["value"] <= 2000)], "sum")


def iter_respiration_variants(demo: Demo) -> Variants:
    records = demo.timelines.select_values("pao2", "fio2")
    care = [
        demo.read_raw_table("respiratoryCare", column).query(f"{column} != 0")
        for column in ("ventstartoffset", "priorventstartoffset")
    ]
    charted = demo.read_raw_table("respiratoryCharting", "respchartoffset", "respcharttypecat")
    starts = pd.concat([*care, charted[charted["respcharttypecat"] == "respFlowPtVentData"]])[["stay", "hours"]]
    starts = starts.assign(hours=np.floor(starts["hours"])).drop_duplicates().sort_values(["stay", "hours"])
    periods = starts.assign(end_hours=starts["hours"] + 6.99, value=1.0, concept="mechanical_ventilation")
    records_with_periods = pd.concat([records, periods], ignore_index=True)
    yield "any ventilator data means 6 hours of ventilation", demo.score_organ("respiration", records_with_periods)

    pao2 = aggregate_by_hour(records[(records["concept"] == "pao2") & records["value"].between(40, 600)], "min")
    fio2 = aggregate_by_hour(records[(records["variable"] == "FiO2") & (records["value"] >= 21)], "max")
    times = pd.concat([pao2, fio2], ignore_index=True)
    ratios = 100 * find_last_values(pao2, times, 2) / np.nan_to_num(find_last_values(fio2, times, 2), nan=21)
    is_ventilated = find_last_values(periods, times, 6) > 0
    scores = np.minimum(4 - np.searchsorted([100, 200, 300, 400], ratios, "right"), np.where(is_ventilated, 4, 2))
    yield "hourly extremes; a PaO2 also pairs with each later FiO2", build_findings(times, scores)


def iter_coagulation_variants(demo: Demo) -> Variants:
    records = demo.timelines.select_values("platelets")
    yield "censored counts are dropped", demo.score_organ("coagulation", records[records["text"] == ""])


def iter_circulation_variants(demo: Demo) -> Variants:
    pressures, drugs = demo.timelines.select_values("mean_bp"), demo.timelines.select_values(*ASSUMED_MCG_PER_ML)
    pressures = pressures[pressures["variable"].isin(["systemicmean", "noninvasivemean"])]

    def score_with(drugs: pd.DataFrame) -> pd.DataFrame:
        return demo.score_organ("circulation", pd.concat([pressures, drugs], ignore_index=True))

    yield "nurses' pressures are not read", score_with(drugs)
    drugs = drugs[drugs["unit"].isin(["mcg/min", "mcg/kg/min", "ml/hr"])]
    yield "infusions with no unit are dropped", score_with(drugs)
    is_volume = drugs["unit"] == "ml/hr"
    rates = drugs["value"] * drugs["concept"].astype(str).map(ASSUMED_MCG_PER_ML) / 60
    drugs = drugs.assign(value=drugs["value"].mask(is_volume, rates), unit=drugs["unit"].mask(is_volume, "mcg/min"))
    yield "mL/h is converted at a usual concentration", score_with(drugs)
    is_last = (drugs["end_hours"] - drugs["hours"]).round(6) >= MAX_RATE_HOURS
    drugs = drugs.assign(end_hours=drugs["end_hours"].mask(is_last, drugs["hours"] + 1e-3))
    yield "a rate is not held after its last record", score_with(drugs)


def iter_nervous_system_variants(demo: Demo) -> Variants:
    records = demo.timelines.select_values("gcs", *sofa.GCS_PARTS)
    records = records[records["variable"].str.startswith("Glasgow coma score:")]
    yield "only one of the labels of the coma scale is read", demo.score_organ("nervous system", records)
    charted = demo.read_raw_table(
        "nurseCharting", "nursingchartoffset", "nursingchartcelltypevalname", "nursingchartvalue"
    )
    charted = charted[charted["nursingchartcelltypevalname"] == "Sedation Score"]
    sedation = aggregate_by_hour(
        charted.assign(value=pd.to_numeric(charted["nursingchartvalue"], errors="coerce")), "min"
    )
    is_sedated = find_last_values(sedation, records.assign(hours=records["hours"] // 1), 0) <= -2
    yield "a sedated patient scores 15", demo.score_organ("nervous system", records[~is_sedated])


def iter_kidney_variants(demo: Demo) -> Variants:
    frames = [demo.score_organ("kidneys", demo.timelines.select_values("creatinine"))]
    for row, urine in read_ricu_urine(demo).groupby("stay"):
        hours = np.arange(urine["hours"].min(), urine["hours"].max() + 1)
        volumes = 24 * urine.set_index("hours")["value"].reindex(hours, fill_value=0).rolling(25, 12).mean()
        scores = np.select([volumes < 200, volumes < 500], [4, 3])
        frames.append(build_findings(pd.DataFrame({"stay": row, "hours": hours}), scores))
    yield "uncharted hours are anuria, and 12 hours suffice", pd.concat(frames, ignore_index=True)


def compare_sofa(demo: Demo) -> pd.DataFrame:
    """Compare the scores at the end of each hour of each stay, and each stay's maximum."""
    reference = demo.read_ricu_output("sofa").set_axis(["hours", *ORGANS, "total", "stay"], axis=1)
    reference = reference[reference["hours"].between(0, demo.timelines.end_hours[reference["stay"]])]
    variants = {
        "respiration": iter_respiration_variants,
        "coagulation": iter_coagulation_variants,
        "circulation": iter_circulation_variants,
        "nervous system": iter_nervous_system_variants,
        "kidneys": iter_kidney_variants,
    }

    def compute_scores(findings: pd.DataFrame, extra_hours: int) -> np.ndarray:
        hourly = findings.assign(hours=findings["hours"] // 1, end_hours=findings["end_hours"] // 1 + extra_hours)
        return np.nan_to_num(find_last_values(sofa.compute_score_steps([hourly]), reference, 1e9))

    def summarize(organ: str, convention: str, scores: np.ndarray) -> dict[str, object]:
        differences = scores - reference[organ]
        maxima = pd.DataFrame({"ours": scores, "theirs": reference[organ]}).groupby(reference["stay"]).max()
        fractions = {
            "equal hours": differences == 0,
            "higher": differences > 0,
            "lower": differences < 0,
            "within 1": differences.abs() <= 1,
            "equal stay maxima": maxima["ours"] == maxima["theirs"],
        }
        return {"organ": organ, "convention": convention} | {key: 100 * mask.mean() for key, mask in fractions.items()}

    rows, our_totals, aligned_totals = [], 0, 0
    for organ, our_findings in sofa.score_organs(demo.timelines).items():
        rows.append(summarize(organ, OURS, our_scores := compute_scores(our_findings, 0)))
        for convention, findings in [
            ("a window of 25 hourly bins", our_findings),
            *(variants[organ](demo) if organ in variants else ()),
        ]:
            rows.append(summarize(organ, convention, scores := compute_scores(findings, 1)))
        our_totals, aligned_totals = our_totals + our_scores, aligned_totals + scores
    rows += [summarize("total", OURS, our_totals), summarize("total", "all of the above", aligned_totals)]
    print(f"SOFA against ricu, in % of {len(reference):,} hours and of {reference['stay'].nunique():,} stays")
    return pd.DataFrame(rows)


def iter_aki_variants(demo: Demo) -> Variants:
    timelines = demo.timelines
    creatinine = timelines.select_values("creatinine")
    rises = drop_earlier_episodes(kdigo.select_creatinine_rises(creatinine))
    urine = read_ricu_urine(demo)
    gaps = urine.groupby("stay")["hours"].diff() + 1
    rates = urine.assign(value=urine["value"] / gaps.where(gaps <= 24, 1)).query("value <= 2000")
    weights = pd.to_numeric(demo.dataset.stays["weight"]).where(lambda values: values.between(1, 500)).fillna(75)
    sums = roll_by_hour(rates, 6, "sum") / weights.to_numpy()[rates["stay"]]
    oliguria = rates[(sums < 0.5) & (rates["hours"] >= 6)]
    yield "urine: the 6 hours' rates are summed, and not averaged", pd.concat([rises, oliguria])
    creatinine = aggregate_by_hour(creatinine[creatinine["value"] <= 15], "median")
    thresholds = np.minimum(roll_by_hour(creatinine, 48, "min") + 0.3, 1.5 * roll_by_hour(creatinine, 168, "min"))
    yield (
        "creatinine: hourly medians, open windows, no rounding",
        pd.concat([creatinine[creatinine["value"] >= thresholds], oliguria]),
    )


def roll_by_hour(records: pd.DataFrame, window_hours: int, function: str) -> np.ndarray:
    """Aggregate `value` over (hour - `window_hours`, hour], for each of the sorted `records`."""
    timed = records.set_index(pd.to_datetime(records["hours"], unit="h"))
    return timed.groupby("stay")["value"].rolling(f"{window_hours}h").agg(function).to_numpy()


def read_yaib_antibiotics(demo: Demo) -> pd.DataFrame:
    """Return the orders and infusions whose names YAIB's dictionary lists."""
    path = require_dataset_directory("yaib-ricu") / "yaib-concepts" / "medications" / "concept-dict.json"
    patterns = {
        item["table"]: item["regex"] for item in json.loads(path.read_text())["abx_duration"]["sources"]["eicu"]
    }
    orders = demo.read_raw_table("medication", "drugstartoffset", "drugname", "drugstopoffset")
    infusions = demo.read_raw_table("infusiondrug", "infusionoffset", "drugname")
    tables = {
        "medication": orders.assign(end_hours=orders["drugstopoffset"] / 60),
        "infusiondrug": infusions.assign(end_hours=infusions["hours"]),
    }
    frames = [
        table[table["drugname"].str.contains(patterns[name].replace("(", "(?:"), case=False, na=False)]
        for name, table in tables.items()
    ]
    return pd.concat(frames).sort_values(["stay", "hours"], ignore_index=True)


def select_long_courses(demo: Demo, antibiotics: pd.DataFrame) -> pd.DataFrame:
    """Return the doses from which antibiotics continue for 72 hours or until death, with gaps of at most 24."""
    doses = antibiotics.assign(hours=antibiotics["hours"] // 1)
    doses["end_hours"] = doses["hours"] + (antibiotics["end_hours"] - antibiotics["hours"]) // 1 + 24
    died = demo.dataset.get_column("icu_mortality") == 1
    death_hours = np.where(died, demo.timelines.end_hours // 1, np.inf)
    starts = []
    for row, stay_doses in doses[doses["hours"] <= death_hours[doses["stay"]]].groupby("stay"):
        for hour in stay_doses["hours"].unique():
            later = stay_doses[stay_doses["hours"] >= hour]
            covered_hours = np.maximum.accumulate(later["end_hours"].to_numpy())
            course_end = covered_hours[np.argmax(np.r_[later["hours"][1:], np.inf] > covered_hours)]
            if course_end >= min(hour + 72, death_hours[row]):
                starts.append((row, hour))
    return pd.DataFrame(starts, columns=["stay", "hours"])


def iter_sepsis_variants(demo: Demo, suspicions: pd.DataFrame, convention: str) -> Variants:
    steps = sofa.compute_score_steps(sofa.score_organs(demo.timelines).values())
    yield convention, sepsis.select_score_rises(steps, suspicions)
    first_suspicions = suspicions.sort_values(["stay", "hours"]).drop_duplicates("stay")
    yield "only the first suspicion counts", sepsis.select_score_rises(steps, first_suspicions)
    steps = demo.read_ricu_output("sofa").rename(columns={"sofa": "value"})
    yield "ricu's own SOFA", sepsis.select_score_rises(steps, first_suspicions)
    first_steps = steps.drop_duplicates("stay").assign(hours=-1e6)
    steps = pd.concat([first_steps, steps]).sort_values(["stay", "hours"])
    yield "the baseline is the first score, and not 0", sepsis.select_score_rises(steps, first_suspicions)


def read_yaib_onsets(demo: Demo, task: str) -> pd.Series:
    """Return the onset of each stay of YAIB's cohort, by row. Its labels are true from 6 hours before the onset."""
    labels = pd.read_parquet(require_dataset_directory("yaib-ricu") / "demo_data" / task / "eicu_demo" / "outc.parquet")
    hours = (labels["time"].dt.total_seconds() / 3600).where(labels["label"])
    return hours.groupby(demo.find_rows(labels["stay_id"])).min() + YAIB_LABEL_HOURS


def compare_onsets(demo: Demo, reference: pd.Series, our_hours: np.ndarray, variants: Variants) -> pd.DataFrame:
    """Count the stays of `reference` by who finds an onset, up to the stay's end or YAIB's last hour."""
    last_hours = np.minimum(demo.timelines.end_hours // 1, YAIB_MAX_HOURS)[reference.index]
    rows, has_theirs, stay_count = [], reference.notna(), len(our_hours)
    hours_by_convention = {OURS: our_hours} | {name: find_first_hours(onsets, stay_count) for name, onsets in variants}
    for convention, all_hours in hours_by_convention.items():
        hours = np.floor(all_hours[reference.index])
        has_ours = hours <= last_hours
        counts = {
            "both": has_ours & has_theirs,
            "same hour": hours == reference,
            "only ours": has_ours & ~has_theirs,
            "only theirs": ~has_ours & has_theirs,
            "neither": ~has_ours & ~has_theirs,
        }
        row = {"convention": convention} | {key: mask.sum() for key, mask in counts.items()}
        rows.append(row | {"agreement": 100 * (has_ours == has_theirs).mean()})
    return pd.DataFrame(rows)


def measure_labelling(dataset: PreparedDataset) -> pd.DataFrame:
    """Time the sample index, the onsets and the labels, with a cut-off every 7.5 minutes."""
    rows = []
    for outcome in ("death", "mean_bp < 55", "aki", "sepsis", "vasopressors", "ventilation"):
        start_seconds = time.process_time()
        cohort = select_study_samples(
            dataset, TrainConfig.from_settings(outcome=outcome, within=6, hours=0, every=0.125)
        )
        seconds, labels = time.process_time() - start_seconds, cohort.sample_columns[f"{outcome} within 6 h"]
        counts = {"samples": cohort.sample_flow[0][1], "at risk": len(labels), "positive": int(labels.sum())}
        rows.append({"outcome": outcome, **counts, "CPU seconds": seconds})
    return pd.DataFrame(rows)


def print_table(table: pd.DataFrame) -> None:
    print(table.to_string(index=False, float_format="%.1f"), end="\n\n")


def print_comparisons(dataset: PreparedDataset) -> None:
    demo, cohort = Demo.from_dataset(dataset), Cohort.from_dataset(dataset)
    print_table(compare_sofa(demo))
    print("AKI against YAIB, in stays")
    aki_hours = kdigo.find_aki_onsets(cohort).hours
    print_table(compare_onsets(demo, read_yaib_onsets(demo, "aki"), aki_hours, iter_aki_variants(demo)))

    print("Sepsis against YAIB, in stays")
    sepsis_hours, antibiotics = sepsis.find_sepsis_onsets(cohort).hours, read_yaib_antibiotics(demo)
    variants = iter_sepsis_variants(demo, select_long_courses(demo, antibiotics), "72 hours of antibiotics, no culture")
    print_table(compare_onsets(demo, read_yaib_onsets(demo, "sepsis"), sepsis_hours, variants))

    print("Sepsis against ricu, in stays")
    cultures = demo.read_raw_table("microLab", "culturetakenoffset")
    steps = sofa.compute_score_steps(sofa.score_organs(demo.timelines).values())
    our_antibiotics = demo.timelines.select_events(*dataset.concept_matcher.vocabulary.list_drugs("antibiotic"))
    rises = sepsis.select_score_rises(steps, sepsis.find_suspicions(our_antibiotics, cultures))
    variants = chain(
        [("cultures from microLab alone", rises)],
        iter_sepsis_variants(demo, sepsis.find_suspicions(antibiotics, cultures), "antibiotics by a list of names"),
    )
    reference = pd.Series(find_first_hours(demo.read_ricu_output("sep3"), len(dataset.stays)))
    print_table(compare_onsets(demo, reference, sepsis_hours, variants))
    print_table(measure_labelling(dataset))


def main(arguments: list[str]) -> None:
    if arguments:
        print_comparisons(PreparedDataset.open(Path(arguments[0])))
        return
    with tempfile.TemporaryDirectory() as directory:
        with redirect_stdout(sys.stderr):
            dataset = vitimm_core.prepare(require_dataset_directory("eicu-demo"), out=Path(directory, "eicu"))
        print_comparisons(dataset)


if __name__ == "__main__":
    main(sys.argv[1:])
