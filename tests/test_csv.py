"""CSV output is safe in a spreadsheet, and round-trips."""

import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vitimm_core.errors import BadFile
from vitimm_core.storage.csv import read_csv, write_csv


def test_formulas_are_escaped_and_numbers_and_ids_are_unchanged(tmp_path):
    frame = pd.DataFrame({"stay_id": ["007", "-5", "=1+1", " @x", "-2+3"], "=head": [-1.5, 0, 1, 2, 3]})
    write_csv(frame, tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["stay_id,'=head", "007,-1.5", "-5,0.0", "'=1+1,1.0", "' @x,2.0", "'-2+3,3.0"]


def test_every_column_type_round_trips(tmp_path):
    columns = {"stay_id": ["7", "8"], "code": ["007", "1"], "label": ["NA", "None"], "=flag": [True, False]}
    frame = pd.DataFrame(columns | {"count": [1, -2], "risk": [0.1 + 0.2, 1e-20], "gap": [np.nan, -np.inf]})
    write_csv(frame, tmp_path / "out.csv")
    pd.testing.assert_frame_equal(read_csv(tmp_path / "out.csv"), frame, check_exact=True)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("'=+-@\t\r\n\", a0é", min_size=1, max_size=5), min_size=1, max_size=4))
def test_any_id_round_trips_and_never_starts_a_formula(tmp_path_factory, ids):
    path = tmp_path_factory.getbasetemp() / "ids.csv"
    write_csv(pd.DataFrame({"stay_id": ids, "risk": 0.5}), path)
    assert read_csv(path)["stay_id"].tolist() == ids
    with path.open(newline="", encoding="utf-8") as file:
        cells = [row[0].lstrip() for row in csv.reader(file)]
    assert not any(cell.startswith(tuple("=+-@")) and not cell[1:].isdigit() for cell in cells if cell[0:1] != "'")


def test_the_error_for_an_empty_file_names_it(tmp_path):
    (tmp_path / "empty.csv").touch()
    with pytest.raises(BadFile, match=r"empty\.csv"):
        read_csv(tmp_path / "empty.csv")
