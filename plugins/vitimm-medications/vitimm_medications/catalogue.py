"""The paper's 46 drugs, by category. `load_item_list` gives their codes."""

from collections.abc import Sequence
from typing import NamedTuple


class Drug(NamedTuple):
    name: str
    unit: str
    aliases: Sequence[str] = ()
    """The other names by which a run of format 1 recognises this drug."""


CATEGORIES = {
    "Antiarrhythmics": [
        Drug("Amiodarone 600/500", "mg"),
        Drug("Amiodarone", "mg", ["amiodarone hcl"]),
        Drug("Lidocaine", "mg", ["lignocaine"]),
        Drug("Adenosine", "mg"),
        Drug("Procainamide", "mg"),
    ],
    "Electrolyte Supplements": [
        Drug("Potassium Chloride", "mEq", ["kcl"]),
        Drug("Calcium Gluconate", "g"),
        Drug("Calcium Gluconate (CRRT)", "g"),
        Drug("K Phos", "mmol", ["potassium phosphate"]),
        Drug("Na Phos", "mmol", ["sodium phosphate"]),
    ],
    "Beta-Blockers": [
        Drug("Metoprolol", "mg"),
        Drug("Labetalol", "mg"),
        Drug("Esmolol", "mg"),
    ],
    "Diuretics": [
        Drug("Furosemide (Lasix)", "mg", ["furosemide", "frusemide", "lasix"]),
        Drug("Furosemide (Lasix) 250/50", "mg"),
        Drug("Mannitol", "g"),
    ],
    "Cardiac Glycosides": [
        Drug("Digoxin (Lanoxin)", "mg", ["digoxin", "lanoxin"]),
    ],
    "Insulins": [
        Drug("Insulin - Regular", "units", ["regular insulin", "insulin regular"]),
        Drug("Insulin - Humalog", "units", ["insulin lispro", "humalog"]),
        Drug("Insulin - Glargine", "units", ["insulin glargine", "lantus"]),
        Drug("Insulin - NPH", "units", ["nph insulin", "insulin nph"]),
        Drug("Insulin - 70/30", "units"),
        Drug("Insulin - Novolog", "units", ["insulin aspart", "novolog"]),
        Drug("Insulin - Humalog 75/25", "units"),
    ],
    "Opioid Analgesics": [
        Drug("Fentanyl", "mcg", ["fentanyl citrate"]),
        Drug("Fentanyl (Concentrate)", "mg"),
        Drug("Hydromorphone (Dilaudid)", "mg", ["hydromorphone", "dilaudid"]),
        Drug("Morphine Sulfate", "mg", ["morphine"]),
        Drug("Meperidine (Demerol)", "mg", ["meperidine", "pethidine", "demerol"]),
        Drug("Methadone Hydrochloride", "mg", ["methadone"]),
    ],
    "Sedatives and Anesthetics": [
        Drug("Propofol", "mg"),
        Drug("Midazolam (Versed)", "mg", ["midazolam", "versed"]),
        Drug("Dexmedetomidine (Precedex)", "mcg", ["dexmedetomidine", "precedex"]),
        Drug("Lorazepam (Ativan)", "mg", ["lorazepam", "ativan"]),
        Drug("Ketamine", "mg"),
        Drug("Diazepam (Valium)", "mg", ["diazepam", "valium"]),
        Drug("Pentobarbital", "mg"),
    ],
    "Thrombolytics": [
        Drug("Alteplase (TPA)", "mg", ["alteplase"]),
    ],
    "Vasopressors and Inotropes": [
        Drug("Norepinephrine", "mg", ["noradrenaline", "levophed"]),
        Drug("Phenylephrine", "mg"),
        Drug("Epinephrine", "mg", ["adrenaline"]),
        Drug("Dopamine", "mg"),
        Drug("Vasopressin", "units"),
        Drug("Milrinone", "mg"),
        Drug("Dobutamine", "mg"),
        Drug("Isuprel", "mg", ["isoproterenol", "isoprenaline"]),
    ],
}

CATEGORY_BY_CLASS = {
    "antiarrhythmic": "Antiarrhythmics",
    "antibiotic": "Antibiotics",
    "beta_blocker": "Beta-Blockers",
    "cardiac_glycoside": "Cardiac Glycosides",
    "diuretic": "Diuretics",
    "electrolyte": "Electrolyte Supplements",
    "inotrope": "Vasopressors and Inotropes",
    "insulin": "Insulins",
    "opioid": "Opioid Analgesics",
    "sedative": "Sedatives and Anesthetics",
    "thrombolytic": "Thrombolytics",
    "vasopressor": "Vasopressors and Inotropes",
}
"""The panel of each `Concept.drug_class`."""

_DRUGS = [drug for drugs in CATEGORIES.values() for drug in drugs]
DRUG_BY_NAME = {name.casefold(): drug for drug in _DRUGS for name in (drug.name, *drug.aliases)}
CATEGORY_BY_DRUG = {drug.name: category for category, drugs in CATEGORIES.items() for drug in drugs}
