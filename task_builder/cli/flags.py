"""argparse, taught absl's conventions: --flag=value, --flag value, and --flag, --noflag or --flag=false."""

import argparse
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

T = TypeVar("T")

_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str, commands: Mapping[str, str] | None = None) -> None:
        self._commands = commands or {}
        listing = "".join(f"\n  {command:<11}{job}" for command, job in self._commands.items())
        super().__init__(
            prog=name,
            description=f"{description}.",
            epilog=f"commands (each has its own --help):{listing}" if listing else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self._flags: list[str] = []
        self._switches: list[str] = []
        self.switch("verbose", "show TensorFlow's log, and a traceback on failure")

    def flag(self, name: str, help: str, *aliases: str, **settings: Any) -> None:
        self._flags += [name, *aliases]
        self.add_argument(*(f"--{each}" for each in (name, *aliases)), help=help, **settings)

    def switch(self, name: str, help: str) -> None:
        self._switches.append(name)
        self.flag(name, help, action="store_true")
        self.add_argument(f"--no{name}", dest=name, action="store_false", help=argparse.SUPPRESS)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        spelt = [self._spell(argument) for argument in arguments]
        if self._commands and spelt and not spelt[0].startswith("-"):
            hint = _suggestion(spelt[0], list(self._commands)) or "; a spec goes after --config"
            self.error(f"there is no command {spelt[0]!r}{hint}")
        return self.parse_args(spelt)

    def _spell(self, argument: str) -> str:
        """Returns the argument as argparse knows it."""
        if not argument.startswith("--") or argument in ("--", "--help"):
            return argument
        written, equals, value = argument[2:].partition("=")
        name = written.replace("-", "_")
        if name in self._switches and equals:
            if value.lower() not in _TRUTH:
                self.error(f"--{name} is true or false, not {value!r}")
            return f"--{name}" if _TRUTH[value.lower()] else f"--no{name}"
        if name not in self._flags and name.removeprefix("no") not in self._switches:
            self.error(
                f"there is no flag --{written}{_suggestion(f'--{name}', [f'--{f}' for f in self._flags])}"
            )
        return f"--{name}{equals}{value}"

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n  help: see `{self.prog} --help`\n")


def add_format_flag(parser: Parser) -> None:
    parser.flag(
        "format", "json prints the result as JSON, and nothing else", choices=("text", "json"), default="text"
    )


def from_flags(record: type[T], flags: argparse.Namespace) -> T:
    """A dataclass whose fields have the flags' names."""
    return record(**{name: getattr(flags, name) for name in cast(Any, record).__dataclass_fields__})


def comma_separated(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _suggestion(word: str, choices: Sequence[str]) -> str:
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(word, choices, 1))
