"""Parsing of numbers with either decimal mark, with or without thousands separators."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from vitimm_core.sources.readers.raw_table import MISSING_MARKERS, RawTable, match_texts

# In the template, G stands for the thousands separator and D for the decimal mark.
_TEMPLATE = r"[-+]?(?:(?:[0-9]+|[1-9][0-9]{0,2}(?:G[0-9]{3})+)(?:D[0-9]*)?|D[0-9]+)(?:[eE][-+]?[0-9]+)?"
_POINT_NUMBER = _TEMPLATE.replace("G", "[, ']").replace("D", r"\.")
_COMMA_NUMBER = _TEMPLATE.replace("G", "[. ']").replace("D", ",")
_NUMBER = f"{_POINT_NUMBER}|{_COMMA_NUMBER}"
# Accounting formats and mainframe exports write -3.5 as (3.5) and as 3.5-.
_NEGATIVE_NUMBER = r"^(?:\( ?([0-9.,][0-9.,' ]*?) ?\)|([0-9.,][0-9.,']*)-)$"
_MAX_EXACT_DIGITS = 15
# Full-width forms, spaces, minus signs and apostrophes only: NFKC would turn 10³ into 103.
_ASCII_TRANSLATION = {0xFF01 + offset: 0x21 + offset for offset in range(94)}
_ASCII_TRANSLATION |= str.maketrans("\u00a0\u2009\u202f−–’", "   --'")


def parse_numbers(table: RawTable, header: str, booleans: bool = False, strict: bool = True) -> np.ndarray:
    """Return a float for each row, with NaN where the cell is not a finite number.

    With `booleans`, `true` and `Checked` are 1, and `false` and `Unchecked` are 0. A cell whose decimal mark is
    ambiguous raises `UserError` if `strict`, and is otherwise NaN.
    """
    if table.frame[header].dtype.kind in "iufb":
        numbers = table.get_column(header).to_numpy(float, na_value=np.nan)
        return np.where(np.isfinite(numbers), numbers, np.nan)
    codes, texts, is_point, is_comma, is_ambiguous = _classify_texts(table, header)
    mark = table.summarize(("decimal mark", header), lambda: _infer_decimal_mark(table, header))
    if mark is None and strict:
        cause = "may have a decimal mark or a thousands separator. Add --decimal . or --decimal ,"
        table.check_rows(
            header, lambda chunk: _compute_ambiguity_mask(chunk, header), f"{cause} to set the decimal mark."
        )
    if is_ambiguous.any():
        is_point = is_point & ~(is_ambiguous & (mark != "."))
        is_comma = is_comma & ~(is_ambiguous & (mark != ","))
    numbers = np.full(len(texts), np.nan)
    numbers[is_point] = _convert_to_floats(texts[is_point], "[, ']")
    numbers[is_comma & ~is_point] = _convert_to_floats(texts[is_comma & ~is_point], "[. ']")
    if booleans:
        has_checkboxes = not table.is_legacy  # as REDCap exports them
        numbers[match_texts(texts, "(?i:true)" + "|(?i:checked)" * has_checkboxes)] = 1
        numbers[match_texts(texts, "(?i:false)" + "|(?i:unchecked)" * has_checkboxes)] = 0
    return np.where(np.isfinite(numbers), numbers, np.nan)[codes]


def is_numeric_column(table: RawTable, header: str) -> bool:
    """Return whether at least half of a sample of the non-blank cells are numbers."""
    if not table.is_text(header):
        return table.frame[header].dtype.kind in "iufb"
    cells = table.sample_cells(header)
    return len(cells) > 0 and bool(match_texts(_normalize_numbers(table, cells), _NUMBER).mean() >= 0.5)


def parse_numbers_or_text(table: RawTable, header: str) -> pd.Series:
    """Return floats if the whole column is numeric, and otherwise strings. Codes such as 01882 are strings.

    Among strings, each number has one canonical spelling, so that its meaning does not depend on other rows.
    """
    if table.is_text(header) or table.frame[header].dtype.kind == "M":
        codes, texts = table.factorize(header)
        cells, is_blank = _normalize_numbers(table, texts), texts.str.lower().isin(MISSING_MARKERS).to_numpy(bool)
        is_number = match_texts(cells, f"{_NUMBER}|(?i:true|false)") & ~match_texts(cells, "0[0-9]+")
        if not (is_number | is_blank).all():
            is_number &= (texts.str.len() <= _MAX_EXACT_DIGITS).to_numpy(bool)
            if is_number.any():
                numbers, is_mostly_numeric = np.full(len(texts), np.nan), is_number[codes].mean() > 0.5
                numbers[codes] = parse_numbers(table, header, booleans=True, strict=is_mostly_numeric)
                is_number &= ~np.isnan(numbers)
                texts[is_number] = [repr(number).removesuffix(".0") for number in numbers[is_number].tolist()]
            return texts.mask(is_blank).take(codes).reset_index(drop=True)
    return pd.Series(parse_numbers(table, header, booleans=True))


class _NumberTexts(NamedTuple):
    """A chunk's distinct texts, with masks over them. Row i has the text `texts[codes[i]]`."""

    codes: np.ndarray
    texts: pd.Series
    is_point: np.ndarray
    """True where the text is a number if the decimal mark is the point."""
    is_comma: np.ndarray
    is_ambiguous: np.ndarray


def _classify_texts(chunk: RawTable, header: str) -> _NumberTexts:
    def classify() -> _NumberTexts:
        codes, texts = chunk.factorize(header)
        texts = _normalize_numbers(chunk, texts)
        is_point, is_comma = match_texts(texts, _POINT_NUMBER), match_texts(texts, _COMMA_NUMBER)
        return _NumberTexts(codes, texts, is_point, is_comma, is_point & is_comma & match_texts(texts, ".*[.,].*"))

    return chunk.memoize(("numbers", header), classify)


def _compute_ambiguity_mask(chunk: RawTable, header: str) -> np.ndarray:
    numbers = _classify_texts(chunk, header)
    return numbers.is_ambiguous[numbers.codes]


def _normalize_numbers(table: RawTable, texts: pd.Series) -> pd.Series:
    """Return `texts` with ASCII digits and separators, and with a leading minus sign on negative numbers."""
    if (mask := ~match_texts(texts, "[ -~]*")).any():
        texts = texts.mask(mask, texts[mask].str.translate(_ASCII_TRANSLATION))
    if not table.is_legacy and (texts.str.endswith(")") | texts.str.endswith("-")).any():
        texts = texts.str.replace(_NEGATIVE_NUMBER, r"-\1\2", regex=True)
    return texts


def _find_decimal_marks(texts: pd.Series, is_point: np.ndarray, is_comma: np.ndarray) -> set[str]:
    """Return each decimal mark for which some text is a valid number with that mark only."""
    is_evidence = (is_point != is_comma) & ~match_texts(texts, ".*[.,]")
    return {mark for mark, mask in ((".", is_point), (",", is_comma)) if (mask & is_evidence).any()}


def _infer_decimal_mark(table: RawTable, header: str) -> str | None:
    """Return the mark from `--decimal`, the whole column or the rest of the table; None if it is ambiguous."""
    if table.options.decimal:
        return table.options.decimal
    marks, has_ambiguity, has_only_points = set(), False, True
    for chunk in table.iter_chunks():
        _, texts, is_point, is_comma, is_ambiguous = _classify_texts(chunk, header)
        marks |= _find_decimal_marks(texts, is_point, is_comma)
        has_ambiguity |= bool(is_ambiguous.any())
        has_only_points &= bool(match_texts(texts[is_ambiguous], "[^,]*").all())
    if not has_ambiguity:
        return "."  # no cell depends on it
    if not marks:
        texts = _normalize_numbers(table, table.sample_all_texts())
        marks = _find_decimal_marks(texts, match_texts(texts, _POINT_NUMBER), match_texts(texts, _COMMA_NUMBER))
    if len(marks) == 1:
        return marks.pop()
    # Spreadsheets separate fields by semicolons in locales whose decimal mark is the comma.
    return "." if has_only_points and not marks and table.separator != ";" else None


def _convert_to_floats(texts: pd.Series, thousands_pattern: str) -> np.ndarray:
    texts = texts.str.replace(thousands_pattern, "", regex=True).str.replace(",", ".").str.lstrip("+")
    return texts.astype("float64[pyarrow]").to_numpy(float)
