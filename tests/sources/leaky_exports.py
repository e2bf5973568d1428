"""Exports whose values are noise up to the cut-off, and functions that each inject one kind of label leak."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

STAY_COUNT = 240
START = pd.Timestamp("2024-03-13 08:00")
SCAN_PLUGIN = """
import numpy as np
from vitimm_core import Chart, Panel, Series, hookimpl

@hookimpl
def load(stay):
    study = stay.last_study("scan")
    return np.loadtxt(study.path)[:6] if study else None

@hookimpl
def render(data):
    return Chart([Panel(f"p{index}", [Series(f"s{index}", [0.0], [value])]) for index, value in enumerate(data)])
"""


@dataclass
class Export:
    rng: np.random.Generator
    stays: pd.DataFrame
    events: pd.DataFrame
    studies: pd.DataFrame | None = None
    files: dict[str, str] = field(default_factory=dict)
    time_columns: set[str] = field(default_factory=lambda: {"time"})
    needs_timestamps: bool = False
    needs_long_table: bool = False

    @property
    def died(self):
        return self.stays["died"].to_numpy(bool)

    def choose_name(self, *names):
        name = str(self.rng.choice(names))
        return [name, name.upper(), name.replace("_", " ").title()][self.rng.integers(3)]

    def add_events(self, variable, time, value, **columns):
        events = pd.DataFrame({"stay_id": self.stays["stay_id"], "variable": variable, "time": time, "value": value})
        self.events = pd.concat([self.events, events.assign(**columns)], ignore_index=True)

    def get_group_indices(self):
        """Return, for each stay, the index of the first stay in its group of four. A group has one label."""
        return np.arange(STAY_COUNT) // 4 * 4


def make_noise_export(seed):
    rng = np.random.default_rng(seed)
    stays = pd.DataFrame({"stay_id": range(STAY_COUNT), "died": (rng.random(STAY_COUNT) < 0.4).astype(int)})
    index = pd.MultiIndex.from_product(
        [range(STAY_COUNT), ["HR", "MAP"], np.arange(1.5, 48, 3)], names=["stay_id", "variable", "time"]
    )
    return Export(rng, stays, index.to_frame(index=False).assign(value=rng.normal(90, 12, len(index)).round(1)))


def inject_repeated_patients(export):
    patients = export.get_group_indices()
    export.stays["died"] = export.died[patients].astype(int)
    for variable in ("Height", "Weight", "Sodium"):
        export.add_events(
            variable,
            1.5,
            (export.rng.normal(100, 15, STAY_COUNT)[patients] + export.rng.normal(0, 0.05, STAY_COUNT)).round(3),
        )
    # Mix `1000` and `1000.0`, as an export from both float and string columns does.
    ids = [f"{1000 + patient}{'.0' * (index % 2)}" if patient else "A1" for index, patient in enumerate(patients)]
    export.stays[export.choose_name("person_id", "uniquepid", "mrn", "pat_no", "individual", "master_key")] = ids


def inject_duplicate_series(export):
    group_indices = export.get_group_indices()
    export.stays["died"] = export.died[group_indices].astype(int)
    copies = pd.DataFrame({"stay_id": group_indices, "copy": range(STAY_COUNT)})
    export.events = export.events.merge(copies).drop(columns="stay_id").rename(columns={"copy": "stay_id"})


def inject_duplicate_files(export):
    group_indices = export.get_group_indices()
    export.stays["died"] = export.died[group_indices].astype(int)
    contents = export.rng.normal(0, 1, (STAY_COUNT, 60))[group_indices]
    export.files = {f"{index}.dat": " ".join(map(str, values)) for index, values in enumerate(contents)}
    export.studies = pd.DataFrame(
        {"stay_id": range(STAY_COUNT), "kind": "scan", "time": 2.5, "path": list(export.files)}
    )


def inject_late_result(export):
    column = export.choose_name("result_time", "storetime", "verified_at", "authorised_date", "lab_done_time")
    export.add_events("Lactate", 47.0, export.rng.normal(2 + 6 * export.died, 0.5).round(2), **{column: 60.0})
    export.time_columns.add(column)


def inject_long_infusion(export):
    column, ends = (
        export.choose_name("endtime", "stop_time", "infusion_end", "finish_time"),
        np.where(export.died, 200.0, 56.0),
    )
    export.events["kind"] = "measurement"
    export.add_events(
        "Heparin", 41.0, export.rng.uniform(8, 12, STAY_COUNT) * (ends - 41), kind="medication", **{column: ends}
    )
    export.time_columns.add(column)
    export.needs_long_table = True


def inject_early_deaths(export):
    is_early = export.died & (export.rng.random(STAY_COUNT) < 0.7)
    ends = np.where(is_early, export.rng.uniform(6, 40, STAY_COUNT).round(1), 96.0)
    export.events = export.events[export.events["time"] < ends[export.events["stay_id"]]]
    if column := export.choose_name("outtime", "deathtime", "discharge_dttm", "left_at", "exitus_time", "", ""):
        export.stays[column] = ends
        export.time_columns.add(column)


def inject_date_only_result(export):
    export.add_events("Troponin", 40.0, export.rng.normal(2 + 6 * export.died, 0.5).round(2))
    export.needs_timestamps = True


def inject_label_copy(export):
    name = export.choose_name("alive", "died", "flag", "status_final")
    copies = export.events[["stay_id", "time"]].drop_duplicates().assign(variable=name, kind="measurement")
    copies["value"] = export.died[copies["stay_id"]] ^ (name.casefold() == "alive")
    export.events = pd.concat([export.events, copies.astype({"value": float}).iloc[1:]], ignore_index=True)


def inject_untimed_notes(export):
    texts = np.where(export.died, "Patient expired on day 8", "Discharged home")
    export.studies = pd.DataFrame({"stay_id": range(STAY_COUNT), "kind": "note", "text": texts})


GROUP_LEAKS = [inject_repeated_patients, inject_duplicate_series, inject_duplicate_files]
"""These reassign the labels, so at most one is injected, before any other leak."""
OTHER_LEAKS = [
    inject_late_result,
    inject_long_infusion,
    inject_date_only_result,
    inject_label_copy,
    inject_early_deaths,
    inject_untimed_notes,
]


def write_export(export, directory):
    """Write the tables long or wide, in hours or timestamps, with either separator and in any order of rows."""
    rng, stays, events = export.rng, export.stays, export.events
    if not export.needs_long_table and rng.random() < 0.5:
        keys = [name for name in events if name not in ("variable", "value", "kind")]
        events = events.set_index([*keys, "variable"])["value"].unstack().reset_index()
    tables = {"stays": stays, "events": events.sample(frac=1, random_state=rng), "studies": export.studies}
    has_timestamps, separator = (export.needs_timestamps or rng.random() < 0.5, str(rng.choice([",", ";", "\t"])))
    directory.mkdir()
    for name, table in tables.items():
        if table is None:
            continue
        if has_timestamps:
            columns = export.time_columns & set(table.columns)
            table = table.assign(
                **{column: (START + pd.to_timedelta(table[column], unit="h")).dt.round("s") for column in columns}
            )
            table = table.assign(start=START) if name == "stays" else table
        table.to_csv(directory / f"{name}.csv", index=False, sep=separator)
    for name, content in export.files.items():
        (directory / name).write_text(content)
    return directory
