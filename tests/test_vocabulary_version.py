"""A stored run reads new data through the installed vocabulary, so each version's meaning is pinned here.

If a test of a hash fails, the edit changes the scores of stored runs. CONTRIBUTING.md says what to do.
"""

import hashlib
import json
from dataclasses import asdict
from itertools import product

import pandas as pd
import pytest
from synthetic_hospital import make_hospital
from tiny_models import no_report  # noqa: F401

import vitimm_core
from vitimm_core import UserError
from vitimm_core.concepts.frames import add_concept_columns
from vitimm_core.concepts.vocabulary import VOCABULARY_VERSION, load_vocabulary, read_data_file

HASHES_BY_VERSION = {1: {"definitions": "2572b92abbceac14", "mapped events": "a3daa80ac6fed8f1"}}
"""Never edit the entry of a released version."""
UNITS = ("", "mg/dL", "umol/L", "g/L", "mEq/L", "%", "kPa", "°F", "lb", "K/uL", "mg", "mcg/kg/min")
RESULTS = ((0.4, ""), (37.0, ""), (9999.0, ""), (None, "<0.1"), (None, "120/80"), (None, "2+"), (None, "positive"))


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def test_the_definitions_are_those_of_their_version():
    """Comments and layout are not hashed. Order is, because a later name or code takes precedence."""
    definitions = [asdict(load_vocabulary()), read_data_file("item_lists.toml")]
    text = json.dumps(definitions, default=lambda model: model.model_dump(exclude_defaults=True))
    assert hash_text(text) == HASHES_BY_VERSION[VOCABULARY_VERSION]["definitions"]


def test_the_code_maps_events_as_their_version_did():
    rows = [
        (concept.name, "medication" if concept.drug_class else "measurement", unit, *result)
        for concept, unit, result in product(load_vocabulary().concepts.values(), UNITS, RESULTS)
    ]
    events = add_concept_columns(pd.DataFrame(rows, columns=["variable", "kind", "unit", "value", "text"]))
    assert 0.1 < (events["concept"].ne("") & events["concept_value"].notna()).mean() < 0.9
    columns = events[["concept", "concept_value", "concept_unit", "part"]]
    text = columns.to_csv(index=False, float_format="%.8g", lineterminator="\n")
    assert hash_text(text) == HASHES_BY_VERSION[VOCABULARY_VERSION]["mapped events"]


@pytest.mark.usefixtures("few_boosting_rounds")
def test_a_run_of_another_vocabulary_version_is_refused(tmp_path):
    frames, path = make_hospital(80), tmp_path / "run/run.json"
    vitimm_core.train(frames, modality="clinical", label="died", model="trees", out=path.parent)
    stored = json.loads(path.read_text())
    assert stored["vocabulary_version"] == VOCABULARY_VERSION
    path.write_text(json.dumps(stored | {"vocabulary_version": 99}))
    with pytest.raises(UserError, match=f"version 99 of the concept vocabulary.*{stored['release']}"):
        vitimm_core.predict(path.parent, frames)
