import html
import json
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from helpers import unavailable

INSPECTOR = """<iframe src="report.html" width="400" onload="
  const page = this.contentDocument, found = query => [...page.querySelectorAll(query)];
  const texts = query => found(query).map(node => node.textContent);
  const shown = query => found(query).filter(node => node.checkVisibility()).map(node => node.textContent);
  const choose = label => found('label').find(node => node.textContent.trim() == label).click();
  document.body.textContent = JSON.stringify(%s)"></iframe>"""


def in_a_browser(expression):
    """What this JavaScript gives on site/report.html, at a phone's width. The page must ask for no other file."""
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        unavailable("Chromium isn't installed")
    Path("site/inspector.html").write_text(INSPECTOR % expression)
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory="site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={Path.cwd()}/profile"]
        address = f"http://127.0.0.1:{server.server_port}/inspector.html"
        dump = subprocess.run([browser, *flags, "--dump-dom", address], capture_output=True, timeout=120).stdout
        server.shutdown()
    assert set(requests) - {"/favicon.ico"} == {"/inspector.html", "/report.html"}
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dump.decode(), re.S)[1]))
