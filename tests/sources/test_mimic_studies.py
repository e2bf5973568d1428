import gzip
import random
import re
import textwrap
import zipfile

import pytest
from sources.minimal_mimic import write_minimal_mimic, write_text_file
from sources.source_helpers import get_visible_stay, prepare_with_source

from vitimm_core.errors import UserError
from vitimm_core.sources import mimic
from vitimm_core.sources.mimic.reports import extract_report_text
from vitimm_core.sources.request import Request
from vitimm_core.storage.files import hash_file_metadata

PATIENT_DIRECTORY = "files/p10/p10000001"
REPORT = "     FINAL REPORT\n INDICATION:  ___\n \n FINDINGS: \n \n Lungs are\n clear.\n \n IMPRESSION:  Normal.\n"
EXPECTED_TEXT = "Findings: Lungs are clear. Impression: Normal."


def write_radiographs(directory):
    rows = [
        "dicom_id,subject_id,study_id,ViewPosition,StudyDate,StudyTime",
        "a,10000001,51,AP,21560101,512.3",
        "b,10000001,52,,21560101,95959.9",
        "c,10000001,53,LL,21560102,230000.0",
        "late,10000001,54,AP,21560103,120000.0",
        "early,10000001,55,AP,21551231,235959.0",
        "remote,10000001,57,AP,21560301,120000.0",
        "absent,10000001,56,AP,21560101,120000.0",
    ]
    write_text_file(directory / "mimic-cxr-2.0.0-metadata.csv.gz", "\n".join(rows))
    for study, name in enumerate(["a", "b", "c", "late", "early"], 51):
        write_text_file(directory / f"{PATIENT_DIRECTORY}/s{study}/{name}.jpg", "")
    return directory


def write_reports(directory, report_format):
    directory.mkdir(parents=True, exist_ok=True)
    if report_format == "table":
        rows = [f's{study},Normal.,"Lungs are\n clear.",,' for study in (51, 53)]
        header = "study,impression,findings,last_paragraph,comparison"
        return write_text_file(directory / "mimic_cxr_sectioned.csv", "\n".join([header, *rows]))
    if report_format == "directory":
        for study in (51, 53):
            write_text_file(directory / f"{PATIENT_DIRECTORY}/s{study}.txt", REPORT)
        return directory
    with zipfile.ZipFile(directory / "mimic-cxr-reports.zip", "w") as archive:
        for study in (51, 53):
            archive.writestr(f"{PATIENT_DIRECTORY}/s{study}.txt", REPORT)
    return directory / "mimic-cxr-reports.zip"


@pytest.mark.parametrize("report_format", ["directory", "zip", "table"])
@pytest.mark.parametrize("location", ["named", "inside", "mirror"])
def test_radiographs_in_the_window_are_joined_to_their_reports(tmp_path, report_format, location):
    mirror = tmp_path / "physionet.org/files"
    cxr_directory = write_radiographs(mirror / "mimic-cxr-jpg/2.1.0")
    reports_path = write_reports(cxr_directory if location == "inside" else mirror / "mimic-cxr/2.1.0", report_format)
    options = {
        "cxr": tmp_path if location == "mirror" else cxr_directory,
        "cxr_reports": reports_path if location == "named" else None,
    }
    dataset = prepare_with_source(mimic, write_minimal_mimic(tmp_path / "raw"), tmp_path, **options)
    assert [
        (study.path.name, round(study.hours * 3600), study.view, study.text)
        for study in get_visible_stay(dataset, 31).studies
    ] == [
        ("a.jpg", 312, "AP", EXPECTED_TEXT),
        ("b.jpg", 35_999, "", ""),
        ("c.jpg", 47 * 3600, "LL", ""),
    ]
    assert dataset.manifest.dropped["radiographs that are listed but were not downloaded"] == 1


def test_ecg_statements_are_known_at_the_ecg_time(tmp_path):
    ecg = write_minimal_mimic(tmp_path / "raw") / "ecg"
    record_list = "subject_id,study_id,ecg_time,path\n10000001,41,2156-01-03 00:00:00,files/s41/41\n"
    write_text_file(ecg / "record_list.csv", record_list + "10000001,42,2156-01-02 00:00:00,files/s42/42\n")
    statements = ["Sinus rhythm.", "", "LVH", *[""] * 7, "Abnormal ECG", *[""] * 7]
    header = ",".join(f"report_{index}" for index in range(18))
    write_text_file(ecg / "machine_measurements.csv", f"study_id,{header}\n41,{','.join(statements)}\n")
    for name in ("s41/41.hea", "s41/41.dat", "s42/42.hea"):
        write_text_file(ecg / "files" / name, "")
    [study] = get_visible_stay(prepare_with_source(mimic, tmp_path / "raw", tmp_path), 31).studies
    assert (study.kind, study.view, study.text) == ("ecg", None, "Sinus rhythm. LVH. Abnormal ECG.")


def test_adding_a_radiograph_or_report_invalidates_the_cached_dataset(tmp_path):
    request = Request(write_minimal_mimic(tmp_path), options=mimic.Options())
    write_radiographs(tmp_path / "cxr")
    file_hashes = {hash_file_metadata(mimic.files(request))}
    for name in ("s56/absent.jpg", "s56.txt"):
        write_text_file(tmp_path / "cxr" / PATIENT_DIRECTORY / name, "")
        file_hashes.add(hash_file_metadata(mimic.files(request)))
    assert len(file_hashes) == 3
    assert not any(path.name == "remote.jpg" for path in mimic.files(request))


def test_the_error_names_a_wrong_directory_or_a_truncated_archive(tmp_path):
    raw_directory = write_minimal_mimic(tmp_path / "raw")
    for option, message in {"cxr": "metadata.csv.gz", "ecg": "record_list.csv", "cxr_reports": "needs --cxr"}.items():
        with pytest.raises(UserError, match=message):
            prepare_with_source(mimic, raw_directory, tmp_path, **{option: raw_directory})
    archive = write_reports(write_radiographs(raw_directory / "cxr"), "zip")
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(UserError, match=r"reports\.zip: it is truncated"):
        prepare_with_source(mimic, raw_directory, tmp_path)


@pytest.mark.parametrize(
    ("report", "text"),
    [
        (f"   FINAL ADDENDUM\n IMPRESSION: Died.\n ______\n{REPORT}", EXPECTED_TEXT),
        (f" WET READ: ___\n IMPRESSION: Unsure.\n{REPORT}", EXPECTED_TEXT),
        (f"{REPORT} ______\n   FINAL ADDENDUM\n IMPRESSION: Died.\n", EXPECTED_TEXT),
        (f"{REPORT} \n ADDENDUM:  Died.\n", EXPECTED_TEXT),
        (f"{REPORT} \n NOTIFICATION:  Told ___.\n \n IMPRESSION:\n", EXPECTED_TEXT),
        (REPORT.replace("IMPRESSION", "IMPRESION").replace("\n", "\r\n"), EXPECTED_TEXT),
        (REPORT.replace("IMPRESSION", "CONCLUSION"), EXPECTED_TEXT),
        (" FINDINGS AND IMPRESSION:  Clear.\n", "Impression: Clear."),
        (" FINDINGS:\n LUNGS: Clear.\n \n HEART: Large.\n", "Findings: LUNGS: Clear. HEART: Large."),
        (" HISTORY:  Cough.\n \n Tube in\n place.\n", "Findings: Tube in place."),
        (" HISTORY:  Cough.\n \n AP CHEST:  Clear.\n \n NOTIFICATION: Told.\n", "Findings: Clear."),
        (" HISTORY:  Cough.\n", ""),
    ],
)
def test_report_text_has_findings_and_impression_without_addenda(report, text):
    assert extract_report_text(report) == text


def test_report_text_is_invariant_to_line_wrapping():
    rng = random.Random(0)
    for _ in range(100):
        findings, impression = (" ".join(rng.choices(["No", "ET", "tube.", "___", "4:1"], k=30)) for _ in "ab")
        sections = (f"FINDINGS:  {findings}", f"IMPRESSION:  {impression}")
        wrapped = (textwrap.fill(text, rng.randrange(20, 80), subsequent_indent=" ") for text in sections)
        assert extract_report_text("\n \n ".join(wrapped)) == f"Findings: {findings} Impression: {impression}"


def test_resaved_cxr_metadata_has_views_normalized_and_invalid_dates_refused(tmp_path):
    index_path = write_radiographs(write_minimal_mimic(tmp_path / "raw") / "cxr") / "mimic-cxr-2.0.0-metadata.csv.gz"
    text = gzip.decompress(index_path.read_bytes()).decode()
    write_text_file(index_path, text.replace(",AP,", ", ap ,"))
    dataset = prepare_with_source(mimic, tmp_path / "raw", tmp_path)
    assert dataset.studies["view"].tolist() == ["AP", "", "LL", "AP", "AP"]
    assert dataset.manifest.dropped["radiographs outside every stay's timeline"] == 1
    for cutoff_options, names in (({"hours": 1}, ["a"]), ({"hours": 1, "is_sliding": True}, ["early", "a"])):
        assert [study.path.stem for study in get_visible_stay(dataset, 31, **cutoff_options).studies] == names
    write_text_file(index_path, text.replace("21560102", "02.01.2156"))
    with pytest.raises(UserError, match=r"metadata.csv.gz: .*'02.01.2156'"):
        prepare_with_source(mimic, tmp_path / "raw", tmp_path)


def test_the_error_names_an_archive_with_unsupported_compression(tmp_path):
    archive = write_reports(write_radiographs(write_minimal_mimic(tmp_path / "raw") / "cxr"), "zip")
    deflate64 = re.sub(rb"(?s)(PK\x01\x02.{6})..", rb"\1\t\0", archive.read_bytes())
    archive.write_bytes(deflate64)
    with pytest.raises(UserError, match=r"reports\.zip: .*Extract it"):
        prepare_with_source(mimic, tmp_path / "raw", tmp_path)
