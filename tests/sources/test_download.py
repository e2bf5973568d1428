import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from vitimm_core import limits
from vitimm_core.errors import UserError
from vitimm_core.sources.download import OPEN_DATASETS, Fetcher, download_dataset


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An HTTP server on the loopback interface that stands in for the publisher."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    directory, requested_paths = tmp_path / "served", []
    directory.mkdir()
    failures, client_ports = [], set()
    monkeypatch.setattr("vitimm_core.sources.download._RETRY_DELAYS_SECONDS", (0.0, 0.0, 0.0))

    class Handler(SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            """Answer a request for a data file with the next of `failures`, if any is left."""
            client_ports.add(self.client_address[1])
            if not failures or self.path.endswith(".txt"):
                return super().do_GET()
            failure = failures.pop()
            self.close_connection = failure in ("disconnect", "truncate")
            if failure != "disconnect":
                self.send_response(200 if failure == "truncate" else failure)
                self.send_header("Content-Length", "9" if failure == "truncate" else "0")
                self.send_header("Retry-After", "7" if failure == 429 else "Fri, 08 Jan 2027 15:00:00 GMT")
                self.end_headers()

        def log_request(self, *_):
            requested_paths.append(self.path)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(
            directory=directory,
            requested_paths=requested_paths,
            url=f"http://127.0.0.1:{http_server.server_port}",
            failures=failures,
            client_ports=client_ports,
        )
        http_server.shutdown()


def publish_files(server, files):
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    for name, content in files.items():
        (server.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (server.directory / name).write_bytes(content)
    (server.directory / "SHA256SUMS.txt").write_text("".join(f"{hashes[name]} {name}\n" for name in files))
    return hashes


def publish_archive(server, monkeypatch, archive, member, link_target=None):
    buffer = io.BytesIO()
    if archive.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as zip_file:
            zip_file.writestr(member, "Time")
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as tar_file:
            entry = tarfile.TarInfo(member)
            if link_target:
                entry.type, entry.linkname = tarfile.SYMTYPE, link_target
            else:
                entry.size = 4
            tar_file.addfile(entry, io.BytesIO(b"Time"))
    hashes = publish_files(server, {archive: buffer.getvalue()})
    monkeypatch.setitem(OPEN_DATASETS, "physionet2012", replace(OPEN_DATASETS["physionet2012"], hashes=hashes))


def test_download_fetches_indexed_files_and_prints_licence_and_credit(server, tmp_path, capsys):
    publish_files(server, {"a b.csv": b"1", "records100/1.dat": b"2", "records500/1.dat": b"3"})
    output_directory = download_dataset("ptbxl", tmp_path / "out", server.url)
    assert (output_directory / "a b.csv").read_bytes() + (output_directory / "records100/1.dat").read_bytes() == b"12"
    assert not (output_directory / "records500").exists()
    stdout = capsys.readouterr().out
    assert "Creative Commons Attribution 4.0" in stdout and "Wagner" in stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "served"]


def test_download_reuses_at_most_four_connections(server, tmp_path):
    publish_files(server, {f"records100/{index}.dat": b"%d" % index for index in range(100)})
    output_directory = download_dataset("ptbxl", tmp_path / "out", server.url)
    assert sorted(int(path.read_text()) for path in output_directory.rglob("*.dat")) == list(range(100))
    assert len(server.client_ports) <= 4


@pytest.mark.parametrize("failure", [503, "disconnect", "truncate"])
def test_a_transient_failure_is_retried_a_limited_number_of_times(server, tmp_path, failure):
    publish_files(server, {"a.csv": b"1"})
    server.failures += [failure] * 3
    assert (download_dataset("ptbxl", tmp_path / "first", server.url) / "a.csv").read_bytes() == b"1"
    server.failures += [failure] * 5
    with pytest.raises(UserError, match="could not be fetched"):
        download_dataset("ptbxl", tmp_path / "second", server.url)
    assert server.failures == [failure]


def test_a_throttled_request_waits_for_retry_after(server, tmp_path):
    publish_files(server, {"a.csv": b"1"})
    server.failures.append(429)
    delays = []
    fetcher = Fetcher(f"{server.url}/")
    fetcher._cancelled = SimpleNamespace(wait=delays.append)
    fetcher.fetch_file("a.csv", None, tmp_path)
    assert (delays, (tmp_path / "a.csv").read_bytes()) == ([7], b"1")


@pytest.mark.parametrize(("failure", "message"), [("corrupt", "published hash"), ("absent", "404")])
def test_a_failed_download_leaves_no_output_directory_and_resumes(server, tmp_path, failure, message):
    files = {"first.csv": b"1", "second.csv": b"2"}
    publish_files(server, files)
    second = server.directory / "second.csv"
    second.write_bytes(b"?") if failure == "corrupt" else second.unlink()
    with pytest.raises(UserError, match=f"second.csv.*{message}"):
        download_dataset("mimic-iv-ecg-demo", tmp_path / "out", server.url)
    assert not (tmp_path / "out").exists()
    publish_files(server, files)
    assert (download_dataset("mimic-iv-ecg-demo", tmp_path / "out", server.url) / "second.csv").read_bytes() == b"2"
    assert server.requested_paths.count("/first.csv") == 1


@pytest.mark.parametrize(
    ("name", "index", "message"),
    [
        ("ptbxl", f"{'0' * 64} ../outside.txt", "outside the output directory"),
        ("ptbxl", "<html>Sign in</html>", "not a list of hashes"),
        ("mimic-iv-demo", f"{'0' * 64} other.txt", "published hash"),
        ("ptb-xl", "", "Did you mean 'ptbxl'"),
    ],
)
def test_an_invalid_name_or_index_is_refused_before_any_file_is_fetched(server, tmp_path, name, index, message):
    (server.directory / "SHA256SUMS.txt").write_text(index)
    with pytest.raises(UserError, match=message):
        download_dataset(name, tmp_path / "out", server.url)
    assert set(server.requested_paths) <= {"/SHA256SUMS.txt"}


@pytest.mark.parametrize("archive", ["set-a.zip", "set-c.tar.gz"])
def test_extraction_enforces_the_output_directory_and_the_size_limit(server, tmp_path, monkeypatch, archive):
    publish_archive(server, monkeypatch, archive, "set-a/1.txt")
    output_directory = download_dataset("physionet2012", tmp_path / "valid", server.url)
    assert [file.read_text() for file in output_directory.rglob("*.*")] == ["Time"]

    publish_archive(server, monkeypatch, archive, "../outside.txt")
    with pytest.raises(UserError, match="outside the output directory"):
        download_dataset("physionet2012", tmp_path / "traversal", server.url)
    assert not (tmp_path / "outside.txt").exists()

    monkeypatch.setitem(limits.LIMITS, "unpacked bytes", 3)
    with pytest.raises(UserError, match="limit is 3"):
        download_dataset("physionet2012", tmp_path / "large", server.url)


def test_extraction_refuses_an_absolute_path(server, tmp_path, monkeypatch):
    publish_archive(server, monkeypatch, "set-c.tar.gz", str(tmp_path / "outside.txt"))
    with pytest.raises(UserError, match="outside the output directory"):
        download_dataset("physionet2012", tmp_path / "out", server.url)
    assert not (tmp_path / "outside.txt").exists()


def test_extraction_creates_no_links(server, tmp_path, monkeypatch):
    publish_archive(server, monkeypatch, "set-c.tar.gz", "link", link_target="../served")
    assert list(download_dataset("physionet2012", tmp_path / "out", server.url).iterdir()) == []


def test_records_that_the_index_omits_are_taken_from_the_directory_listing(server, tmp_path, monkeypatch):
    directory = server.directory / "training/training_setA"
    publish_files(server, {f"training/training_setA/p{index}.psv": b"%d" % index for index in range(3)})
    assert len(list(download_dataset("physionet2019", tmp_path / "indexed", server.url).rglob("*.psv"))) == 3

    publish_files(server, {"LICENSE.txt": b"text"})
    dataset = replace(OPEN_DATASETS["physionet2019"], file_counts={"training/training_setA/": 3})
    monkeypatch.setitem(OPEN_DATASETS, "physionet2019", dataset)
    output_directory = download_dataset("physionet2019", tmp_path / "listed", server.url)
    assert sorted(path.read_text() for path in output_directory.rglob("*.psv")) == ["0", "1", "2"]

    (directory / "p0.psv").unlink()
    with pytest.raises(UserError, match="lists 2 records, not 3"):
        download_dataset("physionet2019", tmp_path / "incomplete", server.url)
