"""Gets one file, with progress, resume, retries and a checksum."""

import hashlib
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.errors import InputError, describe, import_extra
from domainbed_drm.core.store.files import digest_of
from domainbed_drm.datasets.download.sources import Remote

RETRIES = 2
BACKOFF = 1.0
_PASSING_STATUSES = (408, 429, *range(500, 600))
_TIMEOUT = (15, 60)
DRIVE_HOST, DRIVE_FILES = "drive.google.com", "https://drive.usercontent.google.com/download"


def fetch(remote: Remote, folder: Path) -> Path:
    """The file, in a subfolder of `folder` that only this address uses. An unfinished one stays there to resume."""
    name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(remote.url).path).rstrip("/").rpartition("/")[2]).lstrip(".")
    file = folder / digest_of(remote.url)[:16] / (name[-100:] or "file")
    partial = file.with_name(f"{file.name}.part")
    if file.exists():
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    if remote.get:
        try:
            Path(remote.get(local_dir=file.parent / "hub")).rename(partial)
        except Exception as error:
            raise InputError(f"{remote.url}: {describe(error)}") from error
    else:
        _get_whole(remote.url, partial)
    try:
        refuse_web_page(partial, remote.url)
        _verify(partial, remote)
    except InputError:
        shutil.rmtree(file.parent)
        raise
    return partial.rename(file)


def _get_whole(url: str, partial: Path) -> None:
    """The libraries retry a request that fails. A transfer that is cut goes on for as long as it gains bytes."""

    def bytes_so_far() -> int:
        return sum(file.stat().st_size for file in partial.parent.glob("*.part"))  # ours, or gdown's

    get, address = _from_server, url
    if urlsplit(url).hostname == DRIVE_HOST:
        get, address = (_from_server, keyed) if (keyed := _keyed_address(url)) else (_from_drive, url)
    while True:
        before = bytes_so_far()
        try:
            return get(address, partial)
        except InputError as error:
            if bytes_so_far() <= before:
                raise InputError(f"{url}: {error}") from error


def refuse_web_page(file: Path, origin: str) -> None:
    with file.open("rb") as opened:
        start = opened.read(4096)
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|meta|script|title|h1)", start, re.IGNORECASE):
        title = re.search(rb"<title>\s*([^<]{1,100})", start, re.IGNORECASE)
        said = f" ({title[1].decode(errors='replace').strip()!r})" if title else ""
        raise InputError(f"{origin} is an HTML page{said}, not the data")


def _verify(file: Path, remote: Remote) -> None:
    if remote.checksum:
        algorithm, _, expected = remote.checksum.partition(":")
        with file.open("rb") as opened:
            found = hashlib.file_digest(opened, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
        if found != expected:
            raise InputError(f"{remote.url}: its {algorithm} checksum is {found}, not {expected}")


def _from_server(url: str, partial: Path) -> None:
    requests, urllib3 = import_extra("requests", "download"), import_extra("urllib3", "download")
    retry = urllib3.Retry(
        RETRIES,
        backoff_factor=BACKOFF,
        status_forcelist=_PASSING_STATUSES,
        raise_on_status=False,
        respect_retry_after_header=False,  # it may ask for hours, and there are other sources
    )
    version = partial.with_name(f"{partial.name}.version")
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    if have and version.exists():
        headers["If-Range"] = version.read_text()  # a file that has changed comes whole
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
            with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
                status, span = response.status_code, response.headers.get("Content-Range", "")
                if status == 200 or (status == 206 and span.startswith(f"bytes {have}-")):
                    return _store(response, partial, version)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise InputError(f"the connection failed ({_innermost(error)})") from error
    if not (have and status in (206, 416)):
        raise InputError(f"HTTP {status} {response.reason}")
    if span != f"bytes */{have}":  # the file isn't whole, and the server can't resume it
        partial.unlink()
        _from_server(url, partial)


def _store(response: Any, partial: Path, version: Path) -> None:
    tag = response.headers.get("ETag", "W/")
    version.unlink(missing_ok=True)
    if stamp := (response.headers.get("Last-Modified") if tag.startswith("W/") else tag):
        version.write_text(stamp)
    mode, length = "ab" if response.status_code == 206 else "wb", int(response.headers.get("Content-Length", 0))
    with partial.open(mode) as file, progress_bar(length, "B", partial.stem) as progress:
        for piece in response.raw.stream(2**16, decode_content=False):
            progress.update(file.write(piece))


def _keyed_address(url: str) -> str | None:
    """An old file on Drive needs its resource key, which gdown drops. With `confirm`, Drive shows no form."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    file_id = query.get("id") or parts.path.partition("/d/")[2].partition("/")[0]
    if not (file_id and "resourcekey" in query):
        return None
    wanted = {"id": file_id, "resourcekey": query["resourcekey"], "export": "download", "confirm": "t"}
    return f"{DRIVE_FILES}?{urlencode(wanted)}"


def _from_drive(url: str, partial: Path) -> None:
    """Drive puts a form in front of large files, which gdown fills in. It keeps its own partial file beside ours."""
    gdown, requests = import_extra("gdown", "download"), import_extra("requests", "download")
    try:
        gdown.download(url, str(partial), resume=True, retries=RETRIES, use_cookies=False, timeout=_TIMEOUT)
    except (requests.RequestException, gdown.exceptions.DownloadError) as error:
        raise InputError(f"Google Drive didn't give it ({describe(error)})") from error


def _innermost(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return describe(error)
