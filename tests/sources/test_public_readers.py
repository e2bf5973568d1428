import re
from pathlib import Path

from sources.format_helpers import get_cells, list_events, write_files

import vitimm_core
from vitimm_core.sources.preparation import DataSpec, open_data


def test_the_manuals_source_reads_clif_through_the_public_readers(tmp_path):
    page = (Path(vitimm_core.__file__).parents[1] / "docs/readers.md").read_text("utf-8")
    (tmp_path / "clif.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    files = {
        "clif_hospitalization.csv": "hospitalization_id,patient_id,admission_dttm,discharge_dttm,discharge_category\n"
        "h1,p1,2024-03-13 08:00:00+00:00,2024-03-16 08:00:00+00:00,Expired\n"
        "h2,p2,2024-03-13 08:00:00+00:00,2024-03-17 08:00:00+00:00,Home\n",
        "clif_vitals.csv": "hospitalization_id,recorded_dttm,vital_category,vital_value\n"
        "h1,2024-03-13 11:00:00+01:00,heart_rate,80\nh2,2024-03-13 09:00:00+00:00,heart_rate,\n"
        "h3,2024-03-13 09:00:00+00:00,heart_rate,70\n",
    }
    dataset = open_data(DataSpec(write_files(tmp_path, files), source=str(tmp_path / "clif.py")))
    assert get_cells(dataset, "mortality") == {"h1": 1, "h2": 0}
    assert get_cells(dataset, "outcome_hours") == {"h1": 72, "h2": None}
    assert list_events(dataset, "h1", 24, "concept", "hours", "value") == [("heart_rate", 2, 80)]
    assert dataset.manifest.dropped == {"vitals with no value": 1, "vitals outside every stay's timeline": 1}
