"""Helpers that write small directories of user tables, and list what is visible of them at the cut-off."""

from collections import namedtuple

from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.sources.preparation import DataSpec, open_data

STAYS_CSV = "stay_id,subject_id,start,age,sex,died\n007,p1,2024-03-13 08:00,61,F,1\n7,p2,2024-04-20 20:15,45,M,0\n"
EVENTS_CSV = "stay_id,time,variable,value\n007,0.5,HR,80\n007,49,HR,200\n7,2,Lactate,1.25\n"

Event = namedtuple("Event", ["stay_id", "variable", "hours", "value"])


def write_tables(directory, **tables):
    """Write each of `tables` as `NAME.csv`. `stays` and `events` have defaults, and None omits a table."""
    directory.mkdir(exist_ok=True, parents=True)
    for name, text in ({"stays": STAYS_CSV, "events": EVENTS_CSV} | tables).items():
        if text is not None:
            (directory / f"{name}.csv").write_bytes(text.encode())
    return directory


def open_test_dataset(directory, spec=None, **tables):
    return open_data(DataSpec(write_tables(directory, **tables), **(spec or {})))


def get_visible_stays(dataset, **cutoff_options):
    stays = iter_visible_stays(
        dataset, range(len(dataset.stays)), Cutoff(facts=tuple(dataset.fact_names), **cutoff_options)
    )
    return {stay.id: stay for stay in stays}


def list_visible_events(dataset, **cutoff_options):
    return [
        Event(stay_id, row.variable, row.hours, row.value)
        for stay_id, stay in get_visible_stays(dataset, **cutoff_options).items()
        for row in stay.events.itertuples()
    ]
