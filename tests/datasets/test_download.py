"""Downloads, from a server on the loopback address. The real sources are replaced in every test."""

import gzip
import hashlib
import io
import json
import os
import random
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from domainbed_drm.core.catalogue import LAYOUTS
from domainbed_drm.core.registry import dataset_class
from domainbed_drm.datasets.download import transfer
from domainbed_drm.datasets.download.sources import SOURCES, Remote, Source, hub_files
from helpers import make_camelyon, make_images

PACS = list(LAYOUTS["PACS"].domains)
STALL = object()
DOWNLOAD = ["download", "--data_dir", "data"]


class Handler(BaseHTTPRequestHandler):
    """Serves `files`. Each request first takes one of `troubles`: a status, or the number of bytes to cut off at."""

    def do_GET(self):
        server, asked = self.server, self.headers.get("Range")
        server.requests.append(asked)
        trouble = server.troubles.pop(0) if server.troubles else None
        server.paths.append(self.path)
        if trouble is STALL:
            return self.rfile.read(1)  # until the client hangs up
        body = server.files.get(self.path.partition("?")[0])
        if body is None or isinstance(trouble, str):
            return self.send_error(int(trouble or 404))
        tag = f'"{hashlib.md5(body).hexdigest()}"'
        start = int(asked[6:-1]) if asked and self.headers.get("If-Range", tag) == tag else 0
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.send_header("ETag", tag)
        self.send_header("X-Repo-Commit", "0" * 40)  # a hub's client asks for it
        self.send_header("Content-Length", len(body) - start)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[start:][:trouble])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    for name in SOURCES:
        monkeypatch.setitem(SOURCES, name, [])
    monkeypatch.setattr(transfer, "BACKOFF", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.troubles, server.requests, server.paths = {}, [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def offer(server, name, path, body, checksum=None):
    if body is not None:
        server.files[path] = body
    checksum = f"sha256:{hashlib.sha256(body or b'').hexdigest()}" if checksum is None else checksum
    SOURCES[name].append(Source(path, lambda: [Remote(server.url + path, checksum)]))


def packed(folder, kind="zip"):
    return Path(shutil.make_archive(folder, kind, folder))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def archive():
    make_images("source/kfold", PACS, count=12)
    make_images("source/__MACOSX/kfold", PACS, count=1)
    return packed("source").read_bytes()


def is_in_place():
    return contents("data/PACS") == contents("source/kfold") and [p.name for p in Path("data").iterdir()] == ["PACS"]


def test_sources_are_tried_in_turn(cli, server, archive):
    offer(server, "PACS", "/gone", None)
    offer(server, "PACS", "/quota", b"<!DOCTYPE html><title>Quota exceeded</title>")
    offer(server, "PACS", "/tampered", archive, "md5:00")
    offer(server, "PACS", "/cut", archive[:-99], "")
    message = cli(*DOWNLOAD, "PACS", expect=1).err
    for reason in (
        "HTTP 404",
        "an HTML page ('Quota exceeded')",
        "md5 checksum",
        "damaged",
        "--from FILE",
        "data/PACS",
    ):
        assert reason in message
    assert not list(Path("data").iterdir())

    offer(server, "PACS", "/good", archive)
    cli(*DOWNLOAD, "PACS")
    assert is_in_place()
    server.requests.clear()
    assert "already in" in cli(*DOWNLOAD, "PACS").out
    assert not server.requests


def test_retries_resume(cli, server, archive):
    offer(server, "PACS", "/pacs.zip", archive)
    server.troubles += ["503", 70_000, "500"]
    cli(*DOWNLOAD, "PACS")
    assert is_in_place()
    assert server.requests[:2] == [None, None] and int(server.requests[-1][6:-1]) >= 65_536


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_command_resumes_unless_the_file_has_changed(cli, server, archive, changed):
    server.files["/x"] = archive[::-1] if changed else archive
    server.troubles += [70_000] + ["500"] * 3
    cli(*DOWNLOAD, "PACS", "--from", f"{server.url}/x", expect=1)
    assert not Path("data/PACS").exists()
    server.files["/x"] = archive
    cli(*DOWNLOAD, "PACS", "--from", f"{server.url}/x")
    assert is_in_place() and server.requests[-1]


def test_mnist_is_fetched_and_a_damaged_copy_mended(cli, server, shared):
    files = sorted((shared / "data/MNIST/raw").iterdir())
    server.files |= {f"/{file.name}": file.read_bytes() for file in files}
    SOURCES["MNIST"].append(Source("mirror", lambda: [Remote(server.url + path) for path in server.files]))
    cli(*DOWNLOAD, "ColoredMNIST")
    Path("data/MNIST/raw", files[1].stem).write_bytes(gzip.decompress(files[1].read_bytes())[:-1])
    cli(*DOWNLOAD, "MNIST", "--from", *files)
    assert contents("data/MNIST/raw") == contents(shared / "data/MNIST/raw")


def test_parquet_from_a_hub(cli, server, monkeypatch):
    domains = list(LAYOUTS["OfficeHome"].domains)
    rows = [
        {
            "image": {"bytes": Path("source", path).read_bytes(), "path": Path(path).name},
            "domain": d,
            "label": int(c == "cat"),
        }
        for path, c, d in make_images("source", domains)
    ]
    features = json.dumps({"info": {"features": {"label": {"names": ["dog", "cat"]}}}})
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": features}), "shard")
    body = Path("shard").read_bytes()
    lfs = {"oid": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 1}
    listing = [{"type": "file", "path": "data/0.parquet", "size": len(body), "oid": "0", "lfs": lfs}]
    server.files["/api/datasets/some/one/tree/main"] = json.dumps(listing).encode()
    SOURCES["OfficeHome"].append(Source("hub", lambda: hub_files("some/one", "main", server.url)))
    server.files["/datasets/some/one/resolve/main/data/0.parquet"] = body[::-1]
    assert "sha256 checksum" in cli(*DOWNLOAD, "OfficeHome", expect=1).err
    server.files["/datasets/some/one/resolve/main/data/0.parquet"] = body
    assert "non-commercial" in cli(*DOWNLOAD, "OfficeHome").out
    assert contents("data/office_home") == contents("source")


def test_terra_incognita_is_built_from_its_annotations(cli):
    make_images("images", ["eccv_18_all_images_sm"], ["."], count=6)
    locations = [38, 43, 46, 100, 100, 7]
    annotations = {
        "images": [{"id": f"i{n}", "location": place, "file_name": f"{n}.png"} for n, place in enumerate(locations)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "empty"}, {"id": 3, "name": "car"}],
        "annotations": [{"image_id": f"i{n}", "category_id": c} for n, c in [*enumerate([1, 1, 2, 1, 3, 1]), (0, 2)]],
    }
    Path("labels/eccv_18_annotation_files").mkdir(parents=True)
    Path("labels/eccv_18_annotation_files/train_annotations.json").write_text(json.dumps(annotations))
    cli(*DOWNLOAD, "TerraIncognita", "--from", packed("images", "gztar"), packed("labels", "gztar"))
    kept = ["38/cat/0", "38/empty/0", "43/cat/1", "46/empty/2", "100/cat/3"]
    assert set(contents("data/terra_incognita")) == {f"location_{name}.png" for name in kept}


def test_domain_net_keeps_only_listed_images(cli):
    parts = []
    for domain in LAYOUTS["DomainNet"].domains:
        make_images(domain, [domain])
        Path(f"{domain}_train.txt").write_text(f"{domain}/cat/0.png 0\n")
        Path(f"{domain}_test.txt").write_text(f"{domain}/dog/2.png 1\n")
        parts += [packed(domain), f"{domain}_train.txt", f"{domain}_test.txt"]
    cli(*DOWNLOAD, "DomainNet", "--from", *parts)
    assert set(contents("data/domain_net/real")) == {"cat/0.png", "dog/2.png"}


def test_a_wilds_bundle(cli):
    make_camelyon("bundle")
    cli(*DOWNLOAD, "WILDSCamelyon", "--from", packed("bundle", "gztar"))
    assert len(dataset_class("WILDSCamelyon")("data", [0], {})) == 5


@pytest.mark.parametrize("entry", ["../escaped", "/tmp/escaped", "a/../../escaped", "..\\escaped", "link", "bomb"])
def test_unsafe_archives_are_refused(refused, entry):
    with tarfile.open("own.tar", "w") as tar:
        member = tarfile.TarInfo(entry)
        member.type, member.linkname = tarfile.SYMTYPE if entry == "link" else tarfile.REGTYPE, ".."
        tar.addfile(member, io.BytesIO())
    with zipfile.ZipFile("own.zip", "w") as archive:
        member = zipfile.ZipInfo(entry)
        member.external_attr = 0o120777 << 16 if entry == "link" else 0
        archive.writestr(member, "..")
        member.file_size *= 2**40 if entry == "bomb" else 1
    for name in ["own.zip"] + ["own.tar"] * (entry != "bomb"):
        assert ("200 times" if entry == "bomb" else "unsafe") in refused(*DOWNLOAD, "PACS", "--from", name)
    assert sorted(map(str, Path().rglob("*"))) == ["data", "own.tar", "own.zip"]


def test_backslashes_in_a_zip_and_hard_links_in_a_tar(cli, archive):
    with zipfile.ZipFile("windows.zip", "w") as windows:
        for name, content in contents("source").items():
            windows.writestr(name.replace("/", "\\"), content)
    cli(*DOWNLOAD, "PACS", "--from", "windows.zip")
    assert is_in_place()
    shutil.rmtree("data")
    os.link("source/kfold/photo/cat/0.png", "source/kfold/photo/cat/twin.png")
    cli(*DOWNLOAD, "PACS", "--from", packed("source", "gztar"))
    assert is_in_place()


def test_a_server_that_cannot_resume_is_asked_for_the_whole_file(cli, server, archive):
    offer(server, "PACS", "/pacs.zip", archive)
    server.troubles += [70_000, "416"]
    cli(*DOWNLOAD, "PACS")
    assert is_in_place() and [bool(asked) for asked in server.requests] == [False, True, False]


def test_the_wrong_archive_and_a_folder_in_the_way(refused, archive):
    assert "all of VLCS's domains" in refused(*DOWNLOAD, "VLCS", "--from", "source.zip")
    make_images("data/PACS")
    assert "in the way" in refused(*DOWNLOAD, "PACS", "--from", "source.zip")
    assert len(contents("data")) == 12


def test_drives_stalls_and_cuts_are_retried_as_long_as_bytes_arrive(server, monkeypatch):
    monkeypatch.setattr(transfer, "DRIVE_HOST", "127.0.0.1")  # the real gdown, which takes it for a plain server
    monkeypatch.setattr(transfer, "_TIMEOUT", (5, 0.3))
    server.files["/uc"] = body = random.Random(0).randbytes(4_000_000)
    server.troubles += [STALL, *[600_000] * 4]
    assert transfer.fetch(Remote(f"{server.url}/uc?id=x"), Path("work")).read_bytes() == body
    assert not server.troubles and len(server.requests) > transfer.RETRIES + 2


def test_a_link_to_drive_keeps_its_resource_key(server, monkeypatch):
    monkeypatch.setattr(transfer, "DRIVE_HOST", "127.0.0.1")
    monkeypatch.setattr(transfer, "DRIVE_FILES", f"{server.url}/download")
    server.files["/download"] = b"data"
    for link in ("/uc?id=0B8&resourcekey=0-2S", "/file/d/0B8/view?resourcekey=0-2S"):
        assert transfer.fetch(Remote(server.url + link), Path("work")).read_bytes() == b"data"
    assert server.paths == ["/download?id=0B8&resourcekey=0-2S&export=download&confirm=t"] * 2


def test_no_open_file_is_removed_which_nfs_would_keep(cli, server, archive, monkeypatch):
    def as_on_nfs(path, *, dir_fd=None):
        inodes = {entry.stat().st_ino for entry in os.scandir("/proc/self/fd") if entry.is_file()}
        if os.stat(path, dir_fd=dir_fd).st_ino in inodes:
            return os.rename(path, Path(path).with_name(".nfs0001"), src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        return unlink(path, dir_fd=dir_fd)

    unlink = os.unlink
    monkeypatch.setattr(os, "unlink", as_on_nfs)
    offer(server, "PACS", "/good", archive)
    cli(*DOWNLOAD, "PACS")
    assert contents("data/PACS") == contents("source/kfold") and not Path("data/.download/PACS").exists()
