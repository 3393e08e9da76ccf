"""Reports a mistake in the options or the set-up as its message, once a node, and suggests what was meant."""

import dis
import errno
import os
import re
import socket
import sys
import time
import traceback
import zlib
from argparse import ArgumentParser
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

T = TypeVar("T")
_PACKAGE = str(Path(__file__).parent)
_LIBRARIES = re.compile(r"[/\\](site|dist)-packages[/\\]|^<|[/\\]contextlib\.py$")
# What jsonargparse's releases say of an unknown key in a config, and of an unknown flag.
_UNKNOWN_TO_PARSER = re.compile(
    r".*'(?P<key>[\w.]+)' is not (accepted|expected)$|[Uu]nrecognized arguments: --(?P<flag>[\w.]+)"
)
# The ranks of a node meet a mistake within this time of each other.
_SPREAD_SECONDS = 2.0


def require_known_options(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = set(known) - {"self", "kwargs"}
    if unknown := sorted(set(given) - names):
        raise TypeError(f"{owner} has no option {', '.join(unknown)}. {_spelling_advice(unknown, names)}")


def _spelling_advice(unknown: Iterable[str], known: Collection[str]) -> str:
    meant = [f"`{match}`" for name in unknown for match in get_close_matches(name, known, n=1)]
    return f"Did you mean {' and '.join(meant)}?" if meant else "Check the spelling."


def suggest_options_in(parser_class: type[ArgumentParser]) -> None:
    """Make LightningCLI's parser say what a misspelt option may have meant, since it refuses one before we see it.

    The class is changed because the parser makes a new instance of it for each `class_path`, which no hook reaches.
    """
    refuse: Any = parser_class.error

    @wraps(refuse)
    def refuse_with_advice(parser: ArgumentParser, message: str, *args: Any, **kwargs: Any) -> Any:
        if unknown := _UNKNOWN_TO_PARSER.match(message):
            known = [action.dest for action in parser._actions]
            message += f". {_spelling_advice([unknown['key'] or unknown['flag']], known)}"
        return refuse(parser, message, *args, **kwargs)

    parser_class.error = refuse_with_advice  # type: ignore[method-assign, assignment]


def checking_options(cls: type[T]) -> type[T]:
    """Make a class's constructor answer a misspelt keyword with `require_known_options`."""
    construct: Any = cls.__init__

    @wraps(construct)
    def check_and_construct(self: object, *args: Any, **kwargs: Any) -> None:
        require_known_options(cls.__name__, kwargs, signature(construct).parameters)
        construct(self, *args, **kwargs)

    cls.__init__ = check_and_construct  # type: ignore[method-assign]
    return cls


def is_mistake(error: BaseException) -> bool:
    """Return whether the package has refused something on purpose. A fault in its own code keeps its traceback."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, ValueError | TypeError | OSError):
        return False
    code = last.tb_frame.f_code
    return code.co_filename.startswith(_PACKAGE) and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def shorten_uncaught_mistakes() -> None:
    sys.excepthook = partial(_report, sys.excepthook)


def _report(
    earlier_hook: Callable[..., Any], kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    if not is_mistake(error) or sys.flags.dev_mode or sys.__stderr__ is None:
        earlier_hook(kind, error, frames)
        return
    paths = ((frame, frame.filename) for frame in traceback.extract_tb(frames))
    users = [frame for frame, path in paths if not (path.startswith(_PACKAGE) or _LIBRARIES.search(path))]
    lines = [*traceback.format_list(users[-1:]), *traceback.format_exception_only(kind, error)]
    job = os.environ.get("MASTER_PORT") or os.environ.get("SLURM_JOB_ID")
    # torch's own hook would hold back what goes to `sys.stderr` until all hooks have returned.
    show = partial(print, "".join(lines), end="", file=sys.__stderr__, flush=True)
    if job and sys.platform == "linux":
        _show_once(show, job, re.sub(r" \(on rank \d+\)$", "", str(error)))
    else:
        show()


def _show_once(show: Callable[[], None], job: str, message: str) -> None:
    """Let only one rank of this node show the message: the one that gets a socket's name, which leaves no file."""
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(f"\0diloco-{job}-{zlib.crc32(message.encode(errors='replace'))}")
            is_first = True
        except OSError as refusal:
            is_first = refusal.errno != errno.EADDRINUSE
        if is_first:
            show()
        time.sleep(_SPREAD_SECONDS)
