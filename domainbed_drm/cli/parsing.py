"""Argument parsing that ends every mistake in one clear message."""

import argparse
import json
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from domainbed_drm.errors import InputError, log, unknown
from domainbed_drm.lazy import load
from domainbed_drm.warm import keep_warm


class Parser(argparse.ArgumentParser):
    """Takes `--data-dir` beside `--data_dir`, and raises InputError instead of printing the usage."""

    def __init__(self, prog: str, description: str | None = None):
        super().__init__(prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def read(self, argv: Iterable[str], namespace: argparse.Namespace | None = None) -> argparse.Namespace:
        words = [re.sub(r"^--([\w-]+)(?==|$)", lambda m: "--" + m[1].replace("-", "_"), word) for word in argv]
        known = self._option_string_actions
        for word in words[: words.index("--")] if "--" in words else words:
            flag = word.partition("=")[0]
            if re.fullmatch(r"--\w+", flag) and flag not in known:
                raise unknown("flag", flag, (name for name in known if name.startswith("--")))
        return self.parse_args(words, namespace)

    def switch(self, name: str, help: str) -> None:
        """A flag without a value. `--no_NAME` turns off what a recipe turns on."""
        self.add_argument(f"--{name}", action="store_true", default=None, help=help)
        self.add_argument(f"--no_{name}", action="store_false", default=None, dest=name, help=argparse.SUPPRESS)


class Value:
    """An argument type whose refusal says what is wanted."""

    def __init__(self, kind: Callable[[str], Any], wanted: str, holds: Callable[[Any], object] = lambda value: True):
        self.kind, self.wanted, self.holds = kind, wanted, holds

    def __call__(self, text: str) -> Any:
        try:
            value = self.kind(text)
        except ValueError:
            value = None
        if value is None or not self.holds(value):
            raise argparse.ArgumentTypeError(f"must be {self.wanted}, not {text!r}")
        return value


def whole(low: int, high: int = 2**31 - 1) -> Value:
    return Value(int, f"a whole number from {low} to {high:,}", lambda value: low <= value <= high)


def choice(*names: str) -> Value:
    return Value(str, f"one of {', '.join(names)}", lambda value: value in names)


def path(text: str) -> str:
    if not text or "\0" in text:
        raise argparse.ArgumentTypeError("must be a path, and is empty")
    return os.path.expanduser(text)


SECONDS = Value(float, "a number of seconds, 0 or more", lambda value: 0 <= value < math.inf)


def json_object(text: str) -> dict[str, Any]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if len(set(keys)) < len(keys):
            raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=once_each)
    except (ValueError, RecursionError) as error:
        example = """'{"lr": 0.001, "class_balanced": true}'"""
        raise argparse.ArgumentTypeError(f"isn't valid JSON ({error}). Write it like {example}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f'must be a JSON object, such as {{"lr": 0.001}}, not {text}')
    return value


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self.seen:  # every job of a sweep may find the same thing
            self.seen.add(message)
            say(f"{getattr(record, 'label', 'warning')}: {message}")


def say(text: str) -> None:
    """Progress and warnings, on standard error and above any progress bar."""
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(text, file=sys.stderr)
    else:
        print(text, file=sys.stderr)


def confirm(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("there is no terminal to ask for confirmation on; pass --skip_confirmation")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def run_command(command: Callable[[Sequence[str]], int], argv: Sequence[str] | None) -> int:
    """The exit status of `command`: 0 done, 1 some work failed, 2 bad usage or input."""
    handler = _Warnings()
    if not any(isinstance(other, _Warnings) for other in log.handlers):  # one command may call another
        log.addHandler(handler)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may hold what the terminal's encoding lacks
    try:
        with keep_warm():
            status = command(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except InputError as error:
        say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        say("Interrupted.")
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        say(f"error: {error}")
        return 1
    finally:
        log.removeHandler(handler)


def dispatch(prog: str, commands: dict[str, tuple[str, str]], argv: Sequence[str]) -> int:
    """Run the command that the first word names. `commands` gives each one's summary and `module:function`."""
    if argv and argv[0] in ("-h", "--help"):
        width = max(map(len, commands))
        print(f"usage: {prog} COMMAND [flags]    (COMMAND --help lists its flags)\n")
        print("\n".join(f"  {name:<{width}}  {summary}" for name, (summary, _) in commands.items()))
        return 0
    if not argv or argv[0].startswith("-"):
        raise InputError(f"{prog} needs a command first: {', '.join(commands)}")
    name = argv[0].replace("-", "_")
    if name not in commands:
        raise unknown("command", argv[0], commands)
    return load(commands[name][1])(argv[1:])
