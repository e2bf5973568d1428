import json

import numpy as np
import pandas as pd
import pytest
import vitimm_ecg as ecg
from vitimm_ecg.detection import SAMPLE_RATE, compute_envelopes, detect_beats
from vitimm_ecg.record import read_recording

import vitimm_core
from vitimm_core import BadFile, Stay, Study
from vitimm_core.testing import check_modality, draw, tell

LEADS = ["I", "II", "III", "aVR", "aVL", "aVF", "V1", "V2", "V3", "V4", "V5", "V6"]
MISSING_SAMPLE = -32768
parametrize_views = pytest.mark.parametrize("view", ["beats", "strips"])


def make_signals(rate=500, interval=0.8, t_height=0.2, t_width=0.05):
    """Return microvolts of shape (10 * rate, 12). Lead n has R waves of 100 (n + 1), on a baseline of 300.

    `t_height` is the T wave's height relative to the R wave's, and `t_width` is in seconds.
    """
    phase = (np.arange(10 * rate) / rate) % interval - interval / 2
    beat = np.exp(-((phase / 0.02) ** 2)) + t_height * np.exp(-(((phase - 0.25) / t_width) ** 2))
    noise = np.random.default_rng(0).normal(0, 3, (len(phase), 12))
    return (np.outer(beat, np.arange(1, 13) * 100) + 300 + noise).round()


def write_record(record_path, samples, names=LEADS, rate=500, gain="1000/mV", bits=16):
    signal_lines = [f"{record_path.name}.dat {bits} {gain} {bits} 0 0 0 0 {name}" for name in names]
    header = [f"{record_path.name} {len(names)} {rate} {len(samples)}", *signal_lines, ""]
    record_path.with_suffix(".hea").write_text("\n".join(header))
    data = np.ascontiguousarray(samples, "<i4").view("u1").reshape(-1, 4)[:, : bits // 8]
    record_path.with_suffix(".dat").write_bytes(data.tobytes())
    return record_path


def make_stay(*paths):
    return Stay("1", studies=[Study("ecg", path, hour, path.name) for hour, path in enumerate(paths)])


def render_series(path, **options):
    options = ecg.Options(**options)
    chart = ecg.render(ecg.load(make_stay(path), options), options)
    return {panel.name: np.asarray(panel.series[0].y) for panel in chart.panels}


def render_pixels(path, **options):
    return draw("ecg", make_stay(path), train=[make_stay(path)], **options)


@parametrize_views
def test_ecg_satisfies_the_plugin_contract(tmp_path, view):
    check_modality("ecg", stays=[make_stay(write_record(tmp_path / "a", make_signals())), Stay("absent")], view=view)


@pytest.mark.parametrize(("rate", "interval"), [(100, 0.8), (257, 1.5), (500, 0.6), (1000, 0.8)])
def test_beats_keep_their_height_and_timing_at_any_rate(tmp_path, rate, interval):
    series = render_series(write_record(tmp_path / "a", make_signals(rate, interval), rate=rate))
    assert [series[lead].max() for lead in LEADS] == pytest.approx(np.arange(1, 13) / 10, rel=0.08)
    assert np.nanmedian(series["RR interval"]) == pytest.approx(interval, abs=0.01)


@parametrize_views
def test_pixels_do_not_depend_on_the_storage_format(tmp_path, view):
    samples = make_signals()
    expected = render_pixels(write_record(tmp_path / "a", samples), view=view)
    for path in (
        write_record(tmp_path / "b", samples, bits=24),
        write_record(tmp_path / "c", samples, gain="1/uV"),
        write_record(tmp_path / "d", samples[:, ::-1], [lead.upper() for lead in LEADS[::-1]]).with_suffix(".hea"),
    ):
        assert np.array_equal(render_pixels(path, view=view), expected)


@pytest.mark.parametrize("bits", [16, 24])
def test_a_thousand_units_are_one_millivolt(tmp_path, bits):
    path = write_record(tmp_path / "a", np.array([[1000]]), ["II"], bits=bits)
    assert render_series(path, view="strips")["II"].tolist() == [1.0]


@parametrize_views
@pytest.mark.parametrize("missing_index", [1, 8])
def test_a_missing_lead_is_blank_and_changes_no_other(tmp_path, view, missing_index):
    samples = make_signals()
    intact = render_series(write_record(tmp_path / "a", samples), view=view)
    samples[:, missing_index] = MISSING_SAMPLE
    damaged = render_series(write_record(tmp_path / "b", samples), view=view)
    changed = {name.removeprefix("QRS ") for name in intact if not np.array_equal(intact[name], damaged[name])}
    assert changed & set(LEADS) == {LEADS[missing_index]}
    assert damaged[LEADS[missing_index]].size == 0


def test_a_gap_is_preserved_and_does_not_lengthen_an_rr_interval(tmp_path):
    samples = make_signals()
    samples[500:1100] = MISSING_SAMPLE
    path = write_record(tmp_path / "a", samples)
    assert np.isnan(render_series(path, view="strips")["I"]).sum() == 600
    assert np.isnan(render_series(path)["Rhythm 1"]).sum() == pytest.approx(300, abs=2)
    assert np.nanmax(render_series(path)["RR interval"]) < 0.81


@pytest.mark.parametrize("lead_count", [1, 12])
@pytest.mark.parametrize(("t_height", "t_width"), [(1, 0.025), (1.5, 0.03), (2, 0.04), (-1, 0.03)])
def test_a_narrow_peaked_t_wave_is_not_a_beat(tmp_path, t_height, t_width, lead_count):
    samples = make_signals(interval=1, t_height=t_height, t_width=t_width)[:, -lead_count:]
    intervals = render_series(write_record(tmp_path / "a", samples, LEADS[-lead_count:]))["RR interval"]
    assert intervals[np.isfinite(intervals)] == pytest.approx([1] * 225, abs=0.01)


def test_a_pause_is_one_long_rr_interval(tmp_path):
    samples = make_signals(interval=1)
    samples[1500:3000] = 300 + np.random.default_rng(0).normal(0, 3, (1500, 12))
    intervals = render_series(write_record(tmp_path / "a", samples))["RR interval"]
    assert np.unique(intervals[np.isfinite(intervals)].round(1)).tolist() == [1, 4]


def test_beats_are_detected_in_leads_that_were_recorded_in_sequence(tmp_path):
    samples = make_signals()
    samples[np.arange(5000)[:, None] // 1250 != np.arange(12) // 3] = MISSING_SAMPLE
    intervals = render_series(write_record(tmp_path / "a", samples))["RR interval"]
    assert intervals[10:225] == pytest.approx([0.8] * 215, abs=0.02)


def test_the_beat_count_matches_the_reference_annotations_of_mit_bih_100(real_data):
    """The database annotates 2,273 beats in this record, of which 34 are premature."""
    millivolts = read_recording(real_data / "wfdb-variety/100", 1806, SAMPLE_RATE).millivolts
    beat_indices = detect_beats(millivolts, compute_envelopes(millivolts))
    assert len(beat_indices) == 2273
    assert beat_indices[:7] / SAMPLE_RATE == pytest.approx(
        np.divide([77, 370, 662, 946, 1231, 1515, 1809], 360), abs=0.02
    )


@pytest.mark.parametrize(("noise", "length"), [(0, 5000), (100, 5000), (100, 3)])
def test_no_beat_is_detected_in_noise(tmp_path, noise, length):
    series = render_series(write_record(tmp_path / "a", np.random.default_rng(0).normal(0, noise, (length, 12))))
    assert series["RR interval"].size == 0
    assert series["II"].size > 0


@parametrize_views
def test_a_short_signal_file_is_refused_with_both_lengths(tmp_path, view):
    signal_path = write_record(tmp_path / "cut", make_signals()).with_suffix(".dat")
    signal_path.write_bytes(signal_path.read_bytes()[:-24])
    with pytest.raises(BadFile, match=r"cut.*119976 bytes.*120000 bytes"):
        render_series(tmp_path / "cut", view=view)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("500 5000", "500 9000000000", "the limit is"),
        ("500 5000", "2 5000", "sampled at 2 Hz"),
        ("a.dat", "b.dat", "missing.*b.dat"),
        ("a.dat", "../a.dat", "cannot be read"),
        ("/mV", "/mmHg", "no signal is named as an ECG lead and measured in volts"),
    ],
)
def test_a_bad_header_is_refused_with_its_cause(tmp_path, old, new, cause):
    header = write_record(tmp_path / "a", make_signals()).with_suffix(".hea")
    header.write_text(header.read_text().replace(old, new))
    with pytest.raises(BadFile, match=cause):
        render_series(header)


def test_the_last_readable_record_is_selected(tmp_path):
    paths = [write_record(tmp_path / name, make_signals()) for name in "ab"]
    stay = make_stay(*paths, write_record(tmp_path / "c", np.full((50, 12), MISSING_SAMPLE)), tmp_path / "gone")
    ecg.load(stay, ecg.Options())
    assert stay.dropped.total() == 2
    assert tell("ecg", stay, train=[stay]) == "ECG: b"


def test_count_selects_the_latest_readable_records_oldest_first(tmp_path):
    paths = [write_record(tmp_path / name, make_signals() * gain) for gain, name in enumerate("abc", 1)]
    stay = make_stay(*paths[:2], tmp_path / "gone", paths[2])
    assert np.array_equal(draw("ecg", stay, count=2), [render_pixels(path) for path in paths[1:]])
    assert tell("ecg", stay, count=5) == "ECG: a\n\nECG: b\n\nECG: c"
    assert draw("ecg", make_stay(paths[0]), count=2).shape[0] == 1
    ecg.load(stay, ecg.Options(count=2))
    assert stay.dropped.total() == 1


def write_eight_lead_record(path, **signal_options):
    return write_record(path, np.delete(make_signals(**signal_options), [2, 3, 4, 5], 1), LEADS[:2] + LEADS[6:])


def test_revision_1_renders_the_values_of_release_0_2_0(tmp_path):
    """That release derived no lead, and counted a narrow T wave as a beat."""
    series = render_series(write_eight_lead_record(tmp_path / "a", t_height=1, t_width=0.03), revision=1)
    expected = [
        0.872,
        1.679,
        0.0,
        0.0,
        0.0,
        0.0,
        5.789,
        6.611,
        7.433,
        8.248,
        9.069,
        9.878,
        18.481,
        18.475,
        19.198,
        106.24,
    ]
    sums = [np.nansum(np.abs(values)) for values in series.values()]
    assert sums == pytest.approx(expected, abs=1e-3)


def test_a_run_of_release_0_2_0_predicts_and_resumes_with_revision_1(tmp_path):
    intervals = np.linspace(0.6, 1.2, 40)
    paths = [
        str(write_eight_lead_record(tmp_path / str(index), interval=interval, t_height=1, t_width=0.03))
        for index, interval in enumerate(intervals)
    ]
    stays = pd.DataFrame({"stay_id": range(40), "is_slow": (intervals > 0.9).astype(int)})
    frames = {"stays": stays, "studies": stays[["stay_id"]].assign(kind="ecg", path=paths)}
    settings = {"modality": "ecg", "label": "is_slow", "model": "trees", "out": tmp_path / "run"}
    run = vitimm_core.train(
        frames, ecg={"revision": 1}, text={"legacy": True}, legacy_timelines=True, use_concepts=False, **settings
    )
    expected = vitimm_core.predict(run, frames)["probability"].tolist()

    # Remove the keys that 0.2.0 did not store.
    manifest, state = (json.loads((run.folder / name).read_text()) for name in ("run.json", "started.json"))
    options = manifest["spec"]["views"][0]["options"]
    del options["revision"], options["count"], state["format"], state["settings"]["options.ecg.revision"]
    del state["settings"]["text.facts"], state["settings"]["legacy_plugins"]
    (run.folder / "run.json").write_text(json.dumps(manifest))
    (run.folder / "started.json").write_text(json.dumps(state))
    assert vitimm_core.predict(run.folder, frames)["probability"].tolist() == expected
    assert vitimm_core.train(frames, resume=True, **settings).metrics == run.metrics


@pytest.mark.parametrize(
    ("record", "leads"),
    [
        *[(name, ["II", "V5"]) for name in ("100", "100skew", "100-no-len")],
        *[(name, ["II", "V"]) for name in ("3000003_0003", "a103l", "v102s")],
        ("100_3chan", ["I", "II", "III"]),
        ("s0010_re", LEADS),
        ("03700181", ["V1"]),
        ("041s/041s", ["I", "III", "V"]),
        ("mixedsignals", ["II", "III", "V"]),
        ("test01_00s", ["ECG 1", "ECG 2", "ECG 3", "ECG 4"]),
        ("test01_00s_frame", ["ECG 1", "ECG 2", "ECG 3"]),
    ],
)
def test_real_records_render_their_leads_and_no_other_signal(real_data, record, leads):
    series = render_series(real_data / "wfdb-variety" / record, view="strips")
    assert [name for name, values in series.items() if values.size and name not in leads] == []
    assert all(series[lead].size for lead in leads)


@pytest.mark.parametrize("record", ["310derive", "311derive", "binformats"])
def test_unnamed_signals_are_not_treated_as_leads(real_data, record):
    with pytest.raises(BadFile, match="no signal is named as an ECG lead"):
        render_series(real_data / "wfdb-variety" / record)


def test_a_real_record_in_microvolts_gives_the_same_pixels(real_data):
    directory = real_data / "wfdb-variety"
    assert np.array_equal(render_pixels(directory / "s0010_re"), render_pixels(directory / "s0010_re_uv"))


def test_beats_are_found_in_every_challenge_record(real_data):
    intervals = [render_series(path)["RR interval"] for path in (real_data / "cinc2021-sample").glob("*.hea")]
    assert len(intervals) == 30
    assert all(0.3 < np.nanmedian(record_intervals) < 1.6 for record_intervals in intervals)


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_header_is_rendered_or_raises_bad_file(tmp_path):
    header = write_record(tmp_path / "a", make_signals()[:, :2], LEADS[:2]).with_suffix(".hea")
    tokens, rng, error_count = header.read_text().split(" "), np.random.default_rng(0), 0
    for _ in range(300):
        mutated_tokens = list(tokens)
        mutated_tokens[rng.integers(len(tokens))] = rng.choice(["", "0", "-1", "1", "1e99", "x", "16x0", "a/2", "\n"])
        header.write_text(" ".join(mutated_tokens[: rng.choice([len(tokens), rng.integers(len(tokens))])]))
        try:
            assert not any(np.isinf(values).any() for values in render_series(header).values())
        except BadFile:
            error_count += 1
    assert 0 < error_count < 300
