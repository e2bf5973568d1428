import re

import pandas as pd
import pytest

from vitimm_core.sources.mimic.phenotypes import PHENOTYPES, find_phenotype


def test_every_hcup_code_maps_to_its_ccs_category(real_data):
    icd9_rows = re.findall(r"^'(\w+) *','(\d+) *'", (real_data / "ccs/dxref_2015.csv").read_text(), re.MULTILINE)
    icd10_rows = pd.read_csv(real_data / "ccs/ccs_dx_icd10cm_2019_1.csv.gz", dtype=str, usecols=[0, 1]).to_numpy()
    assert (len(icd9_rows), len(icd10_rows)) == (15_072, 72_446)
    name_by_ccs = {category["ccs"]: name for name, category in PHENOTYPES.items()}
    for version, table in ((9, icd9_rows), (10, icd10_rows)):
        assert [code for code, ccs in table if find_phenotype(code, version) != name_by_ccs.get(int(ccs))] == []


def test_phenotypes_are_in_benchmark_order(real_data):
    expected_ids = pd.read_csv(real_data / "ccs/phenotypes25.csv")["ccs_id"].unique().tolist()
    assert [category["ccs"] for category in PHENOTYPES.values()] == expected_ids


@pytest.mark.parametrize(
    ("code", "version", "phenotype"),
    [
        ("N1830", 10, "chronic_kidney_disease"),
        ("E8720", 10, "fluid_electrolyte_disorders"),
        ("V560", 9, "chronic_kidney_disease"),
        ("V560", 10, None),
        ("0389", 9, "septicaemia"),
        ("389", 9, None),
    ],
)
def test_lookup_uses_the_parent_prefix_the_icd_version_and_leading_zeros(code, version, phenotype):
    assert find_phenotype(code, version) == phenotype
