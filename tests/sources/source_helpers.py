"""Reads raw files with one source, and returns the stays as a plugin receives them."""

import tempfile
from pathlib import Path

from vitimm_core.data.cutoff import Cutoff, iter_visible_stays
from vitimm_core.data.dataset import PreparedDataset
from vitimm_core.data.writer import write_dataset
from vitimm_core.sources.request import Request


def prepare_with_source(source, path, parent_directory, hours=48.0, labels=None, **options):
    source_options = source.Options(**options) if hasattr(source, "Options") else None
    output_directory = Path(tempfile.mkdtemp(dir=parent_directory))
    write_dataset(source.read(Request(path, hours, labels=labels, options=source_options)), "test", output_directory)
    return PreparedDataset.open(output_directory)


def get_visible_stay(dataset, stay_id, **cutoff_options):
    cutoff = Cutoff(facts=tuple(dataset.fact_names), **cutoff_options)
    return next(iter_visible_stays(dataset, [dataset.find_stay_row(str(stay_id))], cutoff))
