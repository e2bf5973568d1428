"""Downloads the open datasets from their publisher, and verifies each file's SHA-256 hash where one is known."""

import re
import tarfile
import threading
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import requests

from vitimm_core.console import print_message, track_progress
from vitimm_core.errors import BadFile, UserError, make_unknown_name_error
from vitimm_core.limits import check_limit
from vitimm_core.storage.files import check_directory_is_empty, hash_file, hold_lock, is_file, write_file_atomically

_CONNECTION_COUNT = 4
_RETRY_DELAYS_SECONDS = (1.0, 2.0, 5.0, 15.0, 30.0)
_MAX_RETRY_AFTER_SECONDS = 300
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 16
_TRANSIENT_STATUS_CODES = {408, 429, 500, 502, 503, 504}
_INDEX_FILE_NAME = "SHA256SUMS.txt"
_ARCHIVE_SUFFIXES = (".zip", ".tar.gz")
_PHYSIONET_CITATION = "Also cite Goldberger AL et al., Circulation 101(23):e215-e220, 2000."
_CC_BY_LICENCE = "Creative Commons Attribution 4.0, https://creativecommons.org/licenses/by/4.0/"
_ODBL_LICENCE = "Open Database License 1.0, https://opendatacommons.org/licenses/odbl/1-0/"


@dataclass(frozen=True)
class OpenDataset:
    """The location, licence and files of one open dataset."""

    url: str
    licence: str
    credit: str
    hashes: dict[str, str] = field(default_factory=dict)
    """SHA-256 hash by file name. If empty, the publisher's SHA256SUMS.txt lists the files."""
    index_hash: str | None = None
    """The expected hash of SHA256SUMS.txt, if it is pinned."""
    skipped_prefixes: tuple[str, ...] = ()
    """Prefixes of the paths in SHA256SUMS.txt that are not downloaded."""
    file_counts: dict[str, int] = field(default_factory=dict)
    """If SHA256SUMS.txt omits these directories, the number of `.psv` files that the HTML listing of each must link."""


OPEN_DATASETS = {
    "physionet2012": OpenDataset(
        "https://physionet.org/files/challenge-2012/1.0.0/",
        "Open Data Commons Attribution License 1.0, https://opendatacommons.org/licenses/by/1-0/",
        "Silva I, Moody G, Scott DJ, Celi LA, Mark RG. Computing in Cardiology 39:245-248, 2012.",
        hashes={
            "set-a.zip": "1433638192fda622e8bb11a4559b8af2dbb1c69f0e1c3b5b606cc12aabd0a4c5",
            "set-b.zip": "54094c39631797af554ad4233164e004a699521351bd2f2bed50d6564ebc56dc",
            "set-c.tar.gz": "a4a56b95bcee4d50a3874fe298bf2998f2ed0dd98a676579573dc10419329ee1",
            "Outcomes-a.txt": "2613ea60ccda29f87571a7d6b09ad130858a8ccd66325bd073365925026883c2",
            "Outcomes-b.txt": "1305f29734da374a809483229a99f33a9230aa8d4fa74b1a2d6ad788136423d5",
            "Outcomes-c.txt": "0b32dcb7753c0f18f2f5fde498a28618b8879c5e527ce0dae8ad120dd7e205c9",
        },
    ),
    "physionet2019": OpenDataset(
        "https://physionet.org/files/challenge-2019/1.0.0/",
        f"{_CC_BY_LICENCE}; also see its LICENSE.txt",
        "Reyna MA et al. Critical Care Medicine 48(2):210-217, 2020.",
        file_counts={"training/training_setA/": 20_336, "training/training_setB/": 20_000},
    ),
    "eicu-demo": OpenDataset(
        "https://physionet.org/files/eicu-crd-demo/2.0.1/",
        _ODBL_LICENCE,
        "Johnson A et al. eICU Collaborative Research Database Demo 2.0.1; Pollard TJ et al. Scientific Data 5:180178.",
        index_hash="eadde92e7e73248ce1c70e99fa8499c61c7239d6e7b32d1b4cf4746814870e21",
        skipped_prefixes=("sqlite/",),
    ),
    "mimic-iv-demo": OpenDataset(
        "https://physionet.org/files/mimic-iv-demo/2.2/",
        _ODBL_LICENCE,
        "Johnson A et al. MIMIC-IV Clinical Database Demo 2.2, https://doi.org/10.13026/dp1f-ex47.",
        index_hash="19dfd55fac45035ba8e9f4c7e59180ee5184e877504f098e517a434d2646366a",
    ),
    "mimic-iv-demo-omop": OpenDataset(
        "https://physionet.org/files/mimic-iv-demo-omop/0.9/",
        _ODBL_LICENCE,
        "Kallfelz M et al. MIMIC-IV demo data in the OMOP Common Data Model 0.9, https://doi.org/10.13026/p1f5-7x35.",
    ),
    "mimic-iv-demo-fhir": OpenDataset(
        "https://physionet.org/files/mimic-iv-fhir-demo/2.1.0/",
        _ODBL_LICENCE,
        "Bennett A et al. MIMIC-IV Clinical Database Demo on FHIR 2.1.0.",
    ),
    "mimic-iv-ecg-demo": OpenDataset(
        "https://physionet.org/files/mimic-iv-ecg-demo/0.1/",
        _ODBL_LICENCE,
        "Gow B et al. MIMIC-IV-ECG Demo 0.1, https://doi.org/10.13026/4eqn-kt76.",
    ),
    "ptbxl": OpenDataset(
        "https://physionet.org/files/ptb-xl/1.0.3/",
        _CC_BY_LICENCE,
        "Wagner P et al. Scientific Data 7:154, 2020, https://doi.org/10.1038/s41597-020-0495-6.",
        skipped_prefixes=("records500/",),
    ),
}


class Fetcher:
    """Downloads files under `base_url`. Threads may share one instance, and then reuse its connections."""

    def __init__(self, base_url: str) -> None:
        self.base_url = base_url
        self._session = requests.Session()
        self._cancelled = threading.Event()
        self._has_connected = False

    def cancel(self) -> None:
        """Stop retrying, so that an error or Ctrl-C does not wait for the other threads' delays."""
        self._cancelled.set()

    def close(self) -> None:
        self._session.close()

    def fetch_file(self, name: str, expected_sha256: str | None, output_directory: Path) -> None:
        """Write `output_directory / name`, unless it exists and has the hash `expected_sha256`, if that is given."""
        path = output_directory / name
        if is_file(path) and (expected_sha256 is None or hash_file(path) == expected_sha256):
            return
        self.fetch_url(self.base_url + quote(name), expected_sha256, path)

    def fetch_url(self, url: str, expected_sha256: str | None, path: Path) -> None:
        """Write the content of `url` to `path`, and retry after transient failures."""
        for delay in (*_RETRY_DELAYS_SECONDS, None):
            try:
                return self._download(url, expected_sha256, path)
            except requests.RequestException as error:
                retry_after = _get_retry_after_seconds(error)
                if delay is None or not self._is_transient(error) or self._cancelled.wait(max(delay, retry_after)):
                    raise UserError(
                        f"{url} could not be fetched ({error}).\n"
                        "Check the connection and run the command again; it reuses the files that were downloaded."
                    ) from error

    def _download(self, url: str, expected_sha256: str | None, path: Path) -> None:
        with self._session.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            self._has_connected = True
            if not response.ok:
                response.raw.drain_conn()  # an unread body would close the connection
            response.raise_for_status()
            with write_file_atomically(path) as partial_path:
                with partial_path.open("wb") as file:
                    file.writelines(response.iter_content(_CHUNK_BYTES))
                if expected_sha256 and hash_file(partial_path) != expected_sha256:
                    raise BadFile(url, "it does not match its published hash, and was discarded. Try again.")

    def _is_transient(self, error: requests.RequestException) -> bool:
        if isinstance(error, requests.HTTPError) and error.response is not None:
            return error.response.status_code in _TRANSIENT_STATUS_CODES
        return self._has_connected  # a wrong URL or a missing network fails without retries


def _get_retry_after_seconds(error: requests.RequestException) -> int:
    if error.response is not None:
        with suppress(ValueError):  # the header may also hold a date
            return min(int(error.response.headers.get("Retry-After", 0)), _MAX_RETRY_AFTER_SECONDS)
    return 0


def download_dataset(name: str, output_directory: Path, base_url: str | None = None) -> Path:
    """Download the dataset `name` into `output_directory`, unpack its archives, and return `output_directory`.

    The directory appears only when it is complete; a retry reuses the files of an interrupted download. `base_url`
    replaces the publisher's URL of the dataset's directory with that of a mirror.
    """
    if name not in OPEN_DATASETS:
        raise make_unknown_name_error("dataset", name, OPEN_DATASETS)
    dataset = OPEN_DATASETS[name]
    url = (base_url or dataset.url).rstrip("/") + "/"
    check_directory_is_empty(output_directory)
    print_message(f"{name}, from {url}\nLicence: {dataset.licence}\nCredit: {dataset.credit} {_PHYSIONET_CITATION}")
    resolved_directory = output_directory.resolve()
    partial_directory = resolved_directory.with_name(f".{resolved_directory.name}.{name}.part")
    resolved_directory.parent.mkdir(parents=True, exist_ok=True)
    with hold_lock(partial_directory.with_suffix(".lock")), closing(Fetcher(url)) as fetcher:
        check_directory_is_empty(output_directory)
        hashes = dataset.hashes or _fetch_index(fetcher, dataset, partial_directory)
        is_indexed = not dataset.file_counts or any(file.startswith(tuple(dataset.file_counts)) for file in hashes)
        unindexed_files = {} if is_indexed else _fetch_listings(fetcher, dataset, partial_directory)
        _fetch_files(fetcher, {**hashes, **unindexed_files}, partial_directory)
        archives = [partial_directory / file for file in dataset.hashes if file.endswith(_ARCHIVE_SUFFIXES)]
        for archive in archives:
            _extract_archive(archive, partial_directory)
        for archive in archives:
            archive.unlink()
        partial_directory.replace(resolved_directory)
    return output_directory


def _fetch_index(fetcher: Fetcher, dataset: OpenDataset, directory: Path) -> dict[str, str]:
    """Download the publisher's SHA256SUMS.txt, and return the hash of each file to download."""
    (directory / _INDEX_FILE_NAME).unlink(missing_ok=True)
    fetcher.fetch_file(_INDEX_FILE_NAME, dataset.index_hash, directory)
    lines = (directory / _INDEX_FILE_NAME).read_text("utf-8", "replace").strip().splitlines()
    entries = [entry for line in lines if (entry := re.fullmatch(r"([0-9a-f]{64}) [ *]?(.+)", line))]
    if not lines or len(entries) < len(lines):
        raise BadFile(fetcher.base_url + _INDEX_FILE_NAME, "it is not a list of hashes and file names. Check the URL.")
    return {entry[2]: entry[1] for entry in entries if not entry[2].startswith(dataset.skipped_prefixes)}


def _fetch_listings(fetcher: Fetcher, dataset: OpenDataset, directory: Path) -> Mapping[str, None]:
    """Return the files that the HTML listings of `dataset.file_counts` link. They have no hash."""
    names: list[str] = []
    for prefix, expected_count in dataset.file_counts.items():
        listing_path = directory / "listing.html"
        fetcher.fetch_url(fetcher.base_url + prefix, None, listing_path)
        linked_names = set(re.findall(r'href="(?:[^"]*/)?(\w+\.psv)["?]', listing_path.read_text("utf-8", "replace")))
        listing_path.unlink()
        if len(linked_names) != expected_count:
            cause = f"it lists {len(linked_names):,} records, not {expected_count:,}. Check the URL."
            raise BadFile(fetcher.base_url + prefix, cause)
        print_message(f"The publisher lists no hashes for {prefix}, so its {expected_count:,} files are only counted.")
        names += (prefix + name for name in sorted(linked_names))
    return dict.fromkeys(names)


def _fetch_files(fetcher: Fetcher, hashes: Mapping[str, str | None], directory: Path) -> None:
    for name in hashes:
        _check_relative_path(directory, name, fetcher.base_url + _INDEX_FILE_NAME)
    pool = ThreadPoolExecutor(_CONNECTION_COUNT)
    try:
        futures = [pool.submit(fetcher.fetch_file, name, sha256, directory) for name, sha256 in hashes.items()]
        for future in track_progress(futures, len(futures), "Downloading"):
            future.result()
    finally:
        fetcher.cancel()
        pool.shutdown(cancel_futures=True)


def _check_relative_path(directory: Path, name: str, origin: str | Path) -> None:
    """Raise `BadFile` if `name`, a path listed in the file `origin`, resolves outside `directory`."""
    if not (directory / name).resolve().is_relative_to(directory):
        raise BadFile(origin, f"it lists the path '{name}', which is outside the output directory.")


def _extract_archive(path: Path, directory: Path) -> None:
    """Extract the regular files of a zip or tar archive into `directory`. Links and devices are not created."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            check_limit("unpacked bytes", sum(entry.file_size for entry in zip_file.infolist()), path)
            for name in zip_file.namelist():
                _check_relative_path(directory, name, path)
            zip_file.extractall(directory)
        return
    with tarfile.open(path) as tar_file:
        byte_count = 0
        for member in tar_file:
            byte_count += member.size
            check_limit("unpacked bytes", byte_count, path)
            # The data filter would make an absolute path relative instead of raising an error.
            _check_relative_path(directory, member.name, path)
            if member.isfile():
                tar_file.extract(member, directory, set_attrs=False, filter="data")
