"""Adds the concept columns to a table of events, with one decision for each distinct variable and text."""

import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from vitimm_core.concepts.conversion import Conversion, find_conversion
from vitimm_core.concepts.matching import DRUG_KINDS, UNMAPPED_KINDS, ConceptAnswers, ConceptMatcher, Match
from vitimm_core.concepts.names import split_words
from vitimm_core.concepts.results import MAX_RESULT_LENGTH, PLACEHOLDERS, parse_grade, parse_pair, parse_result
from vitimm_core.concepts.units import are_units_equivalent, is_known_unit
from vitimm_core.concepts.vocabulary import Concept, hash_vocabulary

_CATEGORY_TYPE = pa.dictionary(pa.int32(), pa.string())
CONCEPT_SCHEMA = pa.schema(
    {"concept": _CATEGORY_TYPE, "concept_value": pa.float64(), "concept_unit": _CATEGORY_TYPE, "part": pa.int8()}
)
"""`part` is 1 and 2 in the two rows of a result such as 120/80, of which the second is added; otherwise 0."""
_KEY_COLUMNS = ("variable", "code", "unit", "kind")
_BINS_PER_OCTAVE, _BIN_COUNT = 8, 512
_MAX_SUMMARY_ROW_COUNT = 50_000
_CONVERTED_DECIMALS = 9
_SCORE_MAXIMA = (3, 4, 5, 6, 10, 15)


class VariableMapping(BaseModel):
    """How the events with one name and stated unit were read."""

    variable: str
    unit: str
    """The unit in which the values were read, or an empty string if nothing states one."""
    concept: str
    concept_unit: str
    basis: str
    """See `Match.basis`."""
    candidate: str
    """See `Match.candidate`."""
    factor: float
    """Of the conversion from `unit` to `concept_unit`."""
    is_drug: bool
    count: int = 0
    masked_count: int = 0
    """The number of implausible values and placeholders."""
    median: float | None = None
    """Of the non-zero magnitudes before conversion, within 5%."""


@dataclass(frozen=True, eq=False)  # hashed by identity, for the cache of `_read_short_text`
class _Rule:
    match: Match
    conversion: Conversion
    is_measurement: bool
    mapping: VariableMapping | None


class ConceptMapper:
    """Maps any number of tables, and counts what it did to each variable."""

    def __init__(self, answers: ConceptAnswers, source_name: str = "", records_mappings: bool = True) -> None:
        self.matcher, self.records_mappings = ConceptMatcher(answers, source_name), records_mappings
        self._rules: dict[tuple[str, ...], _Rule] = {}
        self._mappings: dict[tuple[object, ...], VariableMapping] = {}
        self._histograms: dict[int, Counter[int]] = defaultdict(Counter)

    def map_events(self, events: pa.Table) -> pa.Table:
        """Return `events` with `CONCEPT_SCHEMA`, replacing an earlier mapping. Its strings are dictionary-encoded."""
        if "part" in events.column_names:
            events = events.filter(pc.not_equal(events["part"], 2)).drop_columns(CONCEPT_SCHEMA.names)
        key_indices, keys = _factorize_columns(events, _KEY_COLUMNS)
        rules = [self._get_rule(key) for key in keys]
        values = np.array(events["value"].to_numpy(), float)
        is_censored, pair_rows, second_values = _read_texts(events["text"], rules, key_indices, values)
        parts = np.zeros(len(values) + len(pair_rows), np.int8)
        if len(pair_rows):
            parts[pair_rows], parts[len(values) :] = 1, 2
            events = pa.concat_tables([events, events.take(pair_rows)])
            pair_keys, pair_indices = np.unique(key_indices[pair_rows], return_inverse=True)
            key_indices[pair_rows] = len(rules) + 2 * pair_indices
            key_indices = np.r_[key_indices, key_indices[pair_rows] + 1]
            rules += [self._get_rule(keys[index], part) for index in pair_keys for part in (1, 2)]
            values, is_censored = np.r_[values, second_values], np.r_[is_censored, np.zeros(len(pair_rows), bool)]
        converted, is_masked = _convert_values(rules, key_indices, values, is_censored)
        concepts = [
            rule.match.concept.id if rule.match.concept and not rule.match.concept.parts else "" for rule in rules
        ]
        units, label_indices = [rule.conversion.unit for rule in rules], key_indices.copy()
        masked_rows = np.flatnonzero(is_masked)
        for index in np.unique(key_indices[masked_rows]).tolist():
            for concept, conversion in _list_alternatives(rules[index].match):
                rows = masked_rows[(key_indices[masked_rows] == index) & is_masked[masked_rows]]
                numbers, (low, high) = conversion.apply(values[rows]).round(_CONVERTED_DECIMALS), _get_range(concept)
                rows, numbers = (column[(numbers >= low) & (numbers <= high)] for column in (rows, numbers))
                converted[rows], is_masked[rows], label_indices[rows] = numbers, False, len(concepts)
                concepts.append(concept.id)
                units.append(conversion.unit)
        if self.records_mappings:
            self._record_counts(rules, key_indices, values, is_masked)
        columns = (
            pa.array(concepts, pa.string()).dictionary_encode().take(label_indices),
            pa.array(converted, from_pandas=True),
            pa.array(units, pa.string()).dictionary_encode().take(label_indices),
            pa.array(parts),
        )
        for field, column in zip(CONCEPT_SCHEMA, columns, strict=True):
            events = events.append_column(field, column)
        return events

    def list_mappings(self) -> list[VariableMapping]:
        """Return how each variable has been read so far, the most frequent first."""
        for mapping in self._mappings.values():
            if histogram := self._histograms.get(id(mapping)):
                bins = sorted(histogram)
                median_bin = bins[np.searchsorted(np.cumsum([histogram[key] for key in bins]), histogram.total() / 2)]
                mapping.median = 2.0 ** ((median_bin - _BIN_COUNT // 2) / _BINS_PER_OCTAVE)
        mappings = [mapping for mapping in self._mappings.values() if mapping.count]
        return sorted(mappings, key=lambda mapping: (-mapping.count, mapping.variable, mapping.unit))

    def _get_rule(self, key: tuple[str, ...], part: int = 0) -> _Rule:
        if (rule := self._rules.get((*key, str(part)))) is not None:
            return rule
        name, code, unit, kind = key
        match = self.matcher.match_variable(name, code, unit, kind or "measurement")
        if part and match.concept and match.concept.parts:
            part_concept = self.matcher.vocabulary.concepts[match.concept.parts[part - 1]]
            match = Match(part_concept, match.conversion, match.basis, match.unit)
        conversion, concept, mapping = match.conversion or Conversion(match.unit or unit), match.concept, None
        if kind not in UNMAPPED_KINDS:
            concept_id, candidate_id = (item.id if item else "" for item in (concept, match.candidate))
            labels = name, match.unit, concept_id, conversion.unit, match.basis, candidate_id, conversion.factor
            fields: dict[str, Any] = dict(zip(VariableMapping.model_fields, labels, strict=False))
            mapping = self._mappings.setdefault(labels, VariableMapping(**fields, is_drug=kind in DRUG_KINDS))
        rule = _Rule(match, conversion, kind not in (*DRUG_KINDS, *UNMAPPED_KINDS), mapping)
        return self._rules.setdefault((*key, str(part)), rule)

    def _record_counts(
        self, rules: list[_Rule], key_indices: np.ndarray, values: np.ndarray, is_masked: np.ndarray
    ) -> None:
        counts, masked_counts = (
            np.bincount(item, minlength=len(rules)) for item in (key_indices, key_indices[is_masked])
        )
        for rule, count, masked_count in zip(rules, counts.tolist(), masked_counts.tolist(), strict=True):
            if rule.mapping:
                rule.mapping.count += count
                rule.mapping.masked_count += masked_count
        step = len(values) // _MAX_SUMMARY_ROW_COUNT + 1
        is_sampled = (counts < 100 * step)[key_indices]
        is_sampled[::step] = True
        key_indices, values = key_indices[is_sampled], values[is_sampled]
        is_measurement = np.array([rule.is_measurement for rule in rules], bool)[key_indices]
        keep_mask = is_measurement & np.isfinite(values) & ~np.isin(values, (0, -1, 999, *PLACEHOLDERS))
        bins = (np.log2(np.abs(values[keep_mask])) * _BINS_PER_OCTAVE).round() + _BIN_COUNT // 2
        cells = key_indices[keep_mask].astype(np.int64) * _BIN_COUNT + bins.clip(0, _BIN_COUNT - 1).astype(np.int64)
        for cell, count in zip(*(item.tolist() for item in np.unique(cells, return_counts=True)), strict=True):
            self._histograms[id(rules[cell // _BIN_COUNT].mapping)][cell % _BIN_COUNT] += count


def hash_mapping(answers: ConceptAnswers) -> str:
    """Return a hash of everything but the events that determines the concept columns."""
    return hashlib.sha256(f"{hash_vocabulary()}{answers.model_dump_json()}".encode()).hexdigest()[:24]


def get_mapper(answers: ConceptAnswers, source_name: str = "") -> ConceptMapper:
    """Return a shared mapper, which keeps its decisions between calls and records no counts."""
    return _create_mapper(answers.model_dump_json(), source_name)


@lru_cache(maxsize=8)
def _create_mapper(answers_json: str, source_name: str) -> ConceptMapper:
    return ConceptMapper(ConceptAnswers.model_validate_json(answers_json), source_name, records_mappings=False)


def _encode_strings(column: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """Return the indices of a dictionary `column`, and its strings. Null is the empty string."""
    encoded = column.chunk(0) if column.num_chunks == 1 else column.unify_dictionaries().combine_chunks()
    strings = [string or "" for string in encoded.dictionary.to_pylist()]
    return encoded.indices.fill_null(len(strings)).to_numpy(), [*strings, ""]


def _factorize_columns(table: pa.Table, names: tuple[str, ...]) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Return each row's index into the distinct combinations of the dictionary columns `names`."""
    columns = [_encode_strings(table[name]) for name in names]
    shape = [len(strings) for _, strings in columns]
    flat_indices = np.zeros(len(table), np.int64)
    for indices, strings in columns:
        flat_indices *= len(strings)
        flat_indices += indices
    key_indices, distinct_indices = _factorize_integers(flat_indices)
    key_columns = zip(columns, np.unravel_index(distinct_indices, shape), strict=True)
    keys = zip(*([strings[index] for index in indices] for (_, strings), indices in key_columns), strict=True)
    return key_indices, list(keys)


def _factorize_integers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value's index into the distinct values, and those in order of appearance."""
    encoded = pa.array(values).dictionary_encode()
    return encoded.indices.to_numpy().astype(np.intp), encoded.dictionary.to_numpy()


def _read_texts(
    texts: pa.ChunkedArray, rules: list[_Rule], key_indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill the missing `values` in place from `texts`.

    Return a mask of the censored values, the rows that hold a pair of numbers, and the second number of each.
    """
    is_censored, rows = np.isinf(values), np.flatnonzero(np.isnan(values))
    text_indices, strings = _encode_strings(texts.take(rows))
    pair_indices, pairs = _factorize_integers(key_indices[rows] * len(strings) + text_indices)
    arguments = ((rules[pair // len(strings)], strings[pair % len(strings)]) for pair in pairs.tolist())
    results = [
        (_read_text if len(text) > MAX_RESULT_LENGTH else _read_short_text)(rule, text) for rule, text in arguments
    ]
    numbers, second_numbers, censored_flags = np.array(results, float).reshape(-1, 3).T
    values[rows], is_censored[rows] = numbers.take(pair_indices), (censored_flags > 0).take(pair_indices)
    is_pair = ~np.isnan(second_numbers).take(pair_indices)
    return is_censored, rows[is_pair], second_numbers[pair_indices[is_pair]]


def _read_text(rule: _Rule, text: str) -> tuple[float, float, bool]:
    """Return the number in `text` in the rule's unit, the second number of a pair, and whether it is censored."""
    concept, unit, nan = rule.match.concept, rule.match.unit, math.nan
    if concept and concept.is_indicator:
        grade = concept.words.get(text.casefold(), concept.words.get("*", parse_grade(text)))
        return (grade if grade is not None else nan if text and rule.match.basis != "code" else 1.0), nan, False
    if not text or len(text) > MAX_RESULT_LENGTH or rule.mapping is None:
        return nan, nan, False
    if rule.is_measurement and (pair := parse_pair(text)):
        if _is_score(pair, rule.mapping, concept):
            return pair[0], nan, False
        if not concept or concept.parts:
            return *pair, False
    if concept and (number := concept.words.get(split_words(text.lstrip("0123456789. ").casefold()))) is not None:
        return number, nan, False
    if (result := parse_result(text)) is None:
        grade = parse_grade(text) if rule.is_measurement and not (concept or unit) else None
        return nan if grade is None else grade, nan, False
    number = result.value
    is_annotation = concept and result.unit.casefold() in concept.suffixes
    if result.unit and not is_annotation and not (unit and are_units_equivalent(result.unit, unit)):
        conversion = find_conversion(result.unit, concept) if concept else None
        if conversion and conversion.unit == rule.conversion.unit:
            number = (conversion.apply(number) - rule.conversion.offset) / rule.conversion.factor
        elif concept or unit or not rule.is_measurement or not is_known_unit(result.unit):
            number = nan
    return number, nan, result.is_censored


_read_short_text = lru_cache(maxsize=2**16)(_read_text)  # blocks repeat their texts, and notes would fill the cache


def _is_score(pair: tuple[float, float], mapping: VariableMapping, concept: Concept | None) -> bool:
    """Return whether `pair` is a score and its maximum, as in a pain of 7/10, and not two measurements."""
    score, maximum = pair
    if concept:
        return concept.unit == "points" and maximum == _get_range(concept)[1]
    is_pair_name = "/" in mapping.variable  # such as `PS/PEEP`
    is_pressure = mapping.unit.casefold().replace(" ", "") in ("mmhg", "cmh2o", "kpa")
    return score <= maximum and maximum in _SCORE_MAXIMA and not (is_pair_name or is_pressure)


def _get_range(concept: Concept | None) -> tuple[float, float]:
    return concept.range if concept and concept.range else (-math.inf, math.inf)


def _convert_values(
    rules: list[_Rule], key_indices: np.ndarray, values: np.ndarray, is_censored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` in their concepts' units, with NaN where they are masked; and the mask."""
    table = [(*rule.conversion[1:], *_get_range(rule.match.concept)) for rule in rules]
    factors, offsets, minima, maxima = np.array(table, float).reshape(-1, 4).T
    converted = values.copy()
    rows = np.flatnonzero(((factors != 1) | (offsets != 0))[key_indices])
    converted[rows] = (values[rows] * factors[key_indices[rows]] + offsets[key_indices[rows]]).round(
        _CONVERTED_DECIMALS
    )
    rows = np.flatnonzero(is_censored)
    converted[rows] = converted[rows].clip(minima[key_indices[rows]], maxima[key_indices[rows]])
    is_masked = (converted < minima[key_indices]) | (converted > maxima[key_indices])
    rows = np.flatnonzero((np.abs(values) >= 999) & ~is_censored)
    is_measurement = np.array([rule.is_measurement for rule in rules], bool)
    is_masked[rows] |= np.isin(values[rows], PLACEHOLDERS) & is_measurement[key_indices[rows]]
    if indicators := [
        index for index, rule in enumerate(rules) if rule.match.concept and rule.match.concept.is_indicator
    ]:
        rows = np.flatnonzero(np.isin(key_indices, indicators))
        # A name alone does not show that other numbers mean "yes": they may be a code such as 1 for no and 2 for yes.
        is_named = np.array([rule.match.basis == "name" for rule in rules])[key_indices[rows]]
        is_masked[rows] |= (values[rows] < 0) | (is_named & (values[rows] > 0) & (values[rows] != 1))
        converted[rows] = np.sign(values[rows])
    converted[is_masked | np.isinf(converted)] = np.nan
    return converted, is_masked


def _list_alternatives(match: Match) -> list[tuple[Concept, Conversion]]:
    """Return the other readings of a value that is implausible as `match` reads it."""
    if match.concept is None:
        return []
    conversions = filter(None, (find_conversion(unit, match.concept) for unit in match.concept.mixed_units))
    alternatives = [(match.concept, conversion) for conversion in conversions]
    return alternatives + ([(match.fallback, Conversion(match.fallback.unit))] if match.fallback else [])
