"""The standard unit concepts that intensive care data uses, for databases that are exported without a vocabulary."""

_CONCEPT_IDS_AND_UNITS = """
    8483 /min       8541 /min       8554 %          8876 mmHg       44777590 cmH2O  44777602 kPa
    586323 °C       8653 °C         9289 °F         8555 s          9593 ms         8550 min        8505 h
    8582 cm         8588 mm         9546 m          9327 in         9330 in
    9529 kg         8504 g          8576 mg         9655 ug         8564 pg         8739 lb
    8587 mL         8519 L          8583 fL         8698 L/min      8795 mL/min     44777613 mL/h   32710 L/min/m2
    8713 g/dL       8636 g/L        8840 mg/dL      8751 mg/L       8837 ug/dL      8748 ug/L       8859 ug/mL
    8842 ng/mL      8817 ng/dL      8725 ng/L       8845 pg/mL      32707 ng/mL
    8753 mmol/L     8749 umol/L     8736 nmol/L     8729 pmol/L     9557 mEq/L      8862 mOsm/kg
    8923 IU/L       8645 U/L        8763 U/mL       8985 IU/mL      9093 uIU/mL     9550 mIU/mL     8752 mm/h
    8848 10^3/uL    8961 10^3/uL    9444 10^9/L     8815 10^6/uL    8734 10^12/L    8784 /uL        8647 /uL
    8523 ratio      8482 pH         9531 kg/m2      8510 units
""".split()  # noqa: SIM905 (a table is easier to check)
UNIT_BY_CONCEPT_ID = dict(zip(_CONCEPT_IDS_AND_UNITS[::2], _CONCEPT_IDS_AND_UNITS[1::2], strict=True))
