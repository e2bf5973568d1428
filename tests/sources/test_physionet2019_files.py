from sources.format_helpers import list_events, open_directory, write_files

from vitimm_core.sources.physionet2019 import _COLUMNS


def test_records_in_other_csv_dialects_read_like_the_published_ones(tmp_path):
    cells = dict.fromkeys(_COLUMNS, "NaN") | {"Temp": "36.5", "Age": "60", "ICULOS": "1", "SepsisLabel": "0"}
    text = f"{'|'.join(cells)}\n{'|'.join(cells.values())}\n"
    files = {
        "p1.psv": text,
        "p2.PSV": text.upper().replace("|", "\t"),
        "p3.psv": text.replace("|", ";").replace(".", ","),
    }
    dataset = open_directory(write_files(tmp_path, files))
    assert [list_events(dataset, key, 1, "variable", "value") for key in ("p1", "p2", "p3")] == [[("Temp", 36.5)]] * 3
