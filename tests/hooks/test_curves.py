import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from domainbed_drm import Hook, register_hook
from domainbed_drm.core.spec.identity import run_id
from helpers import TINY, StopAt, outcome, records, train


def interrupted_and_killed(hook):
    """A run that stops, goes on to its end, and then, as after a kill, goes on from the stop once more."""
    options = {"steps": 9, "hooks": (hook, "sma")}
    assert not train("run", StopAt(30), **options)
    shutil.copy("run/checkpoint.pt", "checkpoint.pt")
    assert 0 < len(records("run")) < 4
    train("run", **options)
    Path("run/done").unlink()
    shutil.copy("checkpoint.pt", "run/checkpoint.pt")
    train("run", **options)
    return records("run")


def test_tensorboard_shows_one_curve_and_changes_no_id():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    written = interrupted_and_killed("tensorboard")
    assert len(list(Path("run/tensorboard").iterdir())) == 3
    events = EventAccumulator("run/tensorboard").Reload()
    assert [point.step for point in events.Scalars("loss")] == [0, 2, 4, 6, 8]
    assert [point.value for point in events.Scalars("loss")] == pytest.approx([r["loss"] for r in written])
    assert len(events.Scalars("sma/env1_out_acc")) == len(events.Scalars("env0_in_macro_f1")) == 5

    train("plain", steps=9, hooks=("sma",))
    assert outcome("plain") == outcome("run")
    assert run_id(records("plain")[0]["args"]) == run_id(written[0]["args"])


class RefusesEveryKey(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(401)


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    """Offline, without a key, and with a server of our own in place of the service."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with HTTPServer(("127.0.0.1", 0), RefusesEveryKey) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        import wandb

        yield wandb
        wandb.teardown()
        server.shutdown()


@pytest.mark.parametrize("key", [None, "0" * 40])
def test_a_missing_or_wrong_key_is_found_before_any_job(wandb, key, refused, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    message = refused("sweep", "launch", *TINY, "--algorithms", "ERM", "--hooks", "wandb")
    assert "wandb login" in message and ("no API key" in message) != bool(key)
    assert not Path("out").exists() and "WANDB_SERVICE" not in os.environ


def test_wandb_is_told_that_a_run_crashed(wandb):
    @register_hook("crash")
    class Crash(Hook):
        def after_step(self, run):
            assert run.step < 3

    with pytest.raises(AssertionError):
        train("run", hooks=("wandb", "crash"))
    wandb.teardown()
    assert exit_codes() == [1]


def exit_codes():
    from wandb.proto.wandb_internal_pb2 import Record

    files = Path("run/wandb").glob("offline-run-*/*.wandb")
    entries = [Record.FromString(payload) for file in files for payload in payloads(file.read_bytes())]
    return sorted(entry.exit.exit_code for entry in entries if entry.HasField("exit"))


def test_wandb_goes_on_under_one_id(wandb):
    written = interrupted_and_killed("wandb")
    wandb.teardown()
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {"run-" + json.loads(Path("run/wandb.json").read_text())["id"]}
    logged = {row["_step"]: row["loss"] for file in files for row in history(file)}
    assert logged == {record["step"]: record["loss"] for record in written}
    assert exit_codes() == [0, 0, 255]


def history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    for payload in payloads(file.read_bytes()):
        if items := Record.FromString(payload).history.item:
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def payloads(data):
    """The file is a LevelDB log behind 7 bytes: blocks of 32 KiB, and a header of 7 bytes for each piece."""
    position, pieces = 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or the last
            yield pieces
            pieces = b""


def test_a_missing_extra_is_named_before_any_job(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install -e '.[wandb]'" in refused("sweep", "launch", *TINY, "--algorithms", "ERM", "--hooks", "wandb")
    assert not Path("out").exists()
