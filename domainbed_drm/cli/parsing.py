"""Argument parsing that ends every mistake in one clear message."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, NoReturn

from domainbed_drm.core.console import say, showing_warnings
from domainbed_drm.core.errors import InputError, Unfinished, unknown
from domainbed_drm.core.spec.options import Kind, Option, Several, Switch
from domainbed_drm.core.spec.run_spec import RUN_OPTIONS
from domainbed_drm.core.warm import keep_warm


class _HelpShown(SystemExit):
    pass


class Parser(argparse.ArgumentParser):
    """Takes `--data-dir` beside `--data_dir`, and raises InputError instead of printing the usage."""

    def __init__(self, prog: str, description: str | None = None, add_help: bool = True):
        self.actions: list[argparse.Action] = []
        super().__init__(prog, description=description, allow_abbrev=False, add_help=add_help)

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _HelpShown(status)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        """The `type` may be an option's Kind."""
        if isinstance(kind := settings.get("type"), Kind):
            settings = {"metavar": kind.metavar} | settings | {"type": partial(_converted, kind)}
        self.actions.append(super().add_argument(*names, **settings))
        return self.actions[-1]

    def add_options(self, options: Mapping[str, Option]) -> None:
        """A flag that isn't given reads as None, so that it overrides nothing."""
        for name, (kind, help, default, _) in options.items():
            if isinstance(kind, Switch):
                self.switch(name, help)
                continue
            if default:
                help += f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
            settings: dict[str, Any] = {"type": kind, "help": help.replace("%", "%%")}
            if isinstance(kind, Several):
                settings |= {"type": kind.each, "nargs": "+", "action": "store" if kind.replaces else "extend"}
            self.add_argument(f"--{name}", **settings)

    def add_run_options(self, *names: str) -> None:
        self.add_options({name: RUN_OPTIONS[name] for name in names})

    def switch(self, name: str, help: str) -> None:
        """A flag without a value. `--no_NAME` turns off what a recipe turns on."""
        self.add_argument(f"--{name}", action="store_true", default=None, help=help)
        self.add_argument(f"--no_{name}", action="store_false", default=None, dest=name, help=argparse.SUPPRESS)

    def read(self, argv: Iterable[str]) -> argparse.Namespace:
        words = [re.sub(r"^--([\w-]+)(?==|$)", lambda m: "--" + m[1].replace("-", "_"), word) for word in argv]
        known = [name for action in self.actions for name in action.option_strings if name.startswith("--")]
        for word in words[: words.index("--")] if "--" in words else words:
            flag = word.partition("=")[0]
            if re.fullmatch(r"--\w+", flag) and flag not in known:
                raise unknown("flag", flag, known)
        return self.parse_args(words)


def _converted(kind: Kind, text: str) -> Any:
    try:
        return kind.accept(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def confirm(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("there is no terminal to ask for confirmation on; pass --skip_confirmation")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def run_command(command: Callable[[Sequence[str]], int], argv: Sequence[str] | None) -> int:
    """The exit status of `command`: 0 done, 1 some work failed, 2 bad usage or input."""
    if sys.stdout is None:  # it was closed, as by >&-
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        os.set_inheritable(sys.stdout.fileno(), True)  # it has taken the descriptor, which workers expect
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may hold what the terminal's encoding lacks
    try:
        with showing_warnings(), keep_warm():
            status = command(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except InputError as error:
        say(f"error: {error}")
        return 2
    except SystemExit as error:
        if isinstance(error, _HelpShown):
            raise
        say(f"error: the work was cut short, since a plugin called sys.exit({error.code!r})")
        return 1
    except KeyboardInterrupt:
        say("Interrupted.")
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Unfinished, OSError) as error:
        say(f"error: {error}")
        return 1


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
    return resolve_name(f"domainbed_drm.{commands[name][1]}")(argv[1:])
