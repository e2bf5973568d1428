"""The Typer application. It passes flags to the Python API, and turns errors into messages and exit codes."""

import atexit
import errno
import gc
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any

import typer
from typer.core import TyperCommand

import vitimm_core
from vitimm_core.config.overrides import ensure_list
from vitimm_core.errors import TrainingInterrupted, UserError
from vitimm_core.sources import OPTIONS_HELP

_GC_THRESHOLD = 50_000
_REPEATABLE_OPTIONS = ("events", "doses")

app = typer.Typer(
    help="Render ICU data as images, describe the rest as text, and train one model on all of it.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


class _StrictCommand(TyperCommand):
    """Refuses a repeated flag that takes one value, of which the parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, count in Counter(parameters).items():
            if count > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                raise _make_repeat_error(parameter.opts[0])
        return super().parse_args(ctx, args)


def _make_repeat_error(flag: str) -> UserError:
    return UserError(f"{flag} is given more than once, and takes one value. Keep one.")


def register_command(shared_flags: dict[str, Any] | None = None) -> Callable[[Callable[..., None]], None]:
    """Return a decorator that registers a command, with the optional `shared_flags` after those of its signature.

    A command with `shared_flags` reads data, so it also accepts unknown flags, which are the source's options.
    """

    epilog = OPTIONS_HELP if shared_flags else None

    def register(function: Callable[..., None]) -> None:
        parameters = signature(function).parameters

        @wraps(function)
        def run_command(**values: Any) -> None:
            function(**{name: values[name] for name in parameters})  # `call_api` reads the others from the context

        shared_parameters = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=flag)
            for name, flag in (shared_flags or {}).items()
        ]
        run_command.__signature__ = Signature([*parameters.values(), *shared_parameters])  # type: ignore[attr-defined]
        settings = dict.fromkeys(("allow_extra_args", "ignore_unknown_options"), bool(shared_flags))
        app.command(cls=_StrictCommand, context_settings=settings, epilog=epilog)(run_command)

    return register


def call_api(context: typer.Context) -> Any:
    """Call the API function of the command's name, with the given flags as keywords, and return its result."""
    keywords = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    keywords = {name: list(value) if isinstance(value, tuple) else value for name, value in keywords.items()}
    arguments = list(context.args)
    # `prepare` takes its data by position, and also as `--data`, which the other commands have.
    leading_flag = [str(keywords["data"])] if str(keywords.get("data")).startswith("--") else []
    if any(argument.partition("=")[0] == "--data" for argument in (*leading_flag, *arguments)):
        if not leading_flag:
            raise _make_repeat_error("--data")
        del keywords["data"]
        arguments = leading_flag + arguments
    for name in ("data", "run"):
        if str(keywords.get(name)).startswith("--"):  # an unknown flag was parsed as the positional argument
            raise UserError(f"Give the {name} directory first, without a flag: vitimm {context.info_name} DIR …")
    api_function = getattr(vitimm_core, str(context.info_name).replace("-", "_"))
    try:
        return api_function(**keywords, **_parse_source_options(arguments))
    except TrainingInterrupted as interruption:
        _exit_with_error(str(interruption), 128 + interruption.signal)
    except KeyboardInterrupt:
        _exit_with_error("Stopped.", 128 + signal.SIGINT)


def _parse_source_options(arguments: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    while arguments:
        flag, separator, value = arguments.pop(0).partition("=")
        if not flag.startswith("--"):
            raise UserError(
                f"Unexpected argument '{flag}'. Quote a value with spaces, or repeat a flag for each value."
            )
        if not separator and (not arguments or arguments[0].startswith("--")):
            raise UserError(f"{flag} is not an option of this command, or lacks its value. See --help.")
        name, value = flag[2:].replace("-", "_"), value if separator else arguments.pop(0)
        if name in options and name not in _REPEATABLE_OPTIONS:
            raise _make_repeat_error(flag)
        options[name] = [*ensure_list(options[name]), value] if name in options else value
    return options


def _skip_final_collections() -> None:
    """Exempt all objects from the collections at exit, unless Triton is imported: it would report them as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """The entry point of `vitimm`. A `UserError` or an `OSError` exits with 2, without a traceback."""
    # The libraries create millions of long-lived objects, which every full collection traverses.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collections)
    try:
        app()
    except UserError as error:
        _exit_with_error(f"Error: {error}")
    except Exception as error:
        # Libraries written in Rust raise their own exception types, whose message includes the OS error's.
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            _exit_with_error(f"Error: {error}\nFree some space (see vitimm cache) and retry; train with --resume.")
        if isinstance(error, OSError):
            _exit_with_error(f"Error: {error}\nCheck the path and its permissions.")
        raise


def _exit_with_error(message: str, exit_code: int = 2) -> None:
    from vitimm_core.console import replace_control_codes

    print(replace_control_codes(message), file=sys.stderr)
    sys.exit(exit_code)
