"""Gets one file, with progress, resume, retries and a checksum."""

import hashlib
import re
import shutil
import time
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from domainbed_drm.core.console import progress_bar
from domainbed_drm.core.errors import InputError, describe, import_extra
from domainbed_drm.core.files import digest_of
from domainbed_drm.datasets.download.sources import Remote

ATTEMPTS = 3  # in a row that bring no new byte
FIRST_PAUSE = 1.0
_TIMEOUT = (15, 60)
DRIVE_HOST, DRIVE_FILES = "drive.google.com", "https://drive.usercontent.google.com/download"


class _Passing(Exception):
    """A failure that another attempt may not meet."""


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
        _get_with_retries(remote.url, partial)
    try:
        refuse_web_page(partial, remote.url)
        _verify(partial, remote)
    except InputError:
        shutil.rmtree(file.parent)
        raise
    return partial.rename(file)


def _get_with_retries(url: str, partial: Path) -> None:
    get, address = _from_server, url
    if urlsplit(url).hostname == DRIVE_HOST:
        get, address = (_from_server, keyed) if (keyed := _keyed_address(url)) else (_from_drive, url)
    failures = most_bytes = 0
    while True:
        try:
            get(address, partial)
            return
        except _Passing as error:
            size = sum(file.stat().st_size for file in partial.parent.glob("*.part"))  # ours, or gdown's
            failures, most_bytes = (0, size) if size > most_bytes else (failures + 1, most_bytes)
            if failures == ATTEMPTS:
                raise InputError(f"{url}: {error}") from error
            time.sleep(FIRST_PAUSE * failures)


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
    requests = import_extra("requests", "download")
    transport_error = import_extra("urllib3", "download").exceptions.HTTPError
    version = partial.with_name(f"{partial.name}.version")
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    if have and version.exists():
        headers["If-Range"] = version.read_text()  # a file that has changed comes whole
    try:
        with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
            status, span = response.status_code, response.headers.get("Content-Range", "")
            if status == 416 and span == f"bytes */{have}":
                return
            if status == 416 or (status == 206 and not span.startswith(f"bytes {have}-")):
                partial.unlink(missing_ok=True)
                raise _Passing("the server can't resume")
            if status not in (200, 206):
                reason = f"HTTP {status} {response.reason}"
                raise _Passing(reason) if status >= 500 or status in (408, 429) else InputError(f"{url}: {reason}")
            have *= status == 206
            tag = response.headers.get("ETag", "W/")
            version.unlink(missing_ok=True)
            if stamp := (response.headers.get("Last-Modified") if tag.startswith("W/") else tag):
                version.write_text(stamp)
            length = int(response.headers.get("Content-Length", 0))
            with partial.open("ab" if have else "wb") as file, progress_bar(length, "B", partial.stem) as progress:
                for piece in response.raw.stream(2**16, decode_content=False):
                    progress.update(file.write(piece))
            if partial.stat().st_size - have < length:
                raise _Passing("the connection closed early")
    except (requests.ConnectionError, requests.Timeout, transport_error) as error:
        raise _Passing(f"the connection failed ({_innermost(error)})") from error
    except requests.RequestException as error:
        raise InputError(f"{url}: {describe(error)}") from error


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
        gdown.download(url, str(partial), resume=True, use_cookies=False, timeout=_TIMEOUT)
    except requests.RequestException as error:
        raise _Passing(f"the connection failed ({_innermost(error)})") from error
    except OSError:
        raise
    except Exception as error:
        if type(error) is gdown.exceptions.DownloadError:  # a cut; a refusal has a subclass of its own
            raise _Passing(f"the connection failed ({describe(error)})") from error
        raise InputError(f"{url}: Google Drive refused it ({describe(error)})") from error


def _innermost(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return describe(error)
