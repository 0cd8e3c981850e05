"""The errors that requant raises on purpose."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class RequantError(Exception):
    """Base of every error that requant raises. `remedy` says what the user can do about it."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(f"{message}\nhelp: {remedy}" if remedy else message)
        self.message = message
        self.remedy = remedy

    @property
    def causes(self) -> Sequence[str]:
        """What is printed, one paragraph each."""
        return [self.message]

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can cross between processes."""
        return type(self), (self.message, self.remedy, *([self.report] if hasattr(self, "report") else []))


class InputError(RequantError):
    """A model, a file or an option cannot be used."""


class Unsupported(InputError):
    """A format cannot hold some nodes of the model, each for a cause of its own."""

    def __init__(self, causes: Sequence[str], remedy: str, nodes: Sequence[str] = ()) -> None:
        super().__init__("\n".join(causes), remedy)
        self._causes, self.nodes = tuple(causes), tuple(nodes)

    @property
    def causes(self) -> Sequence[str]:
        return self._causes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._causes, self.remedy, self.nodes)


class RunError(RequantError):
    """A runtime could not load or run a model."""


class VerificationError(RequantError):
    """The result is wrong, unverified, lossy or of no use to its consumer. `report` is the run's `requant.Report`."""

    def __init__(self, message: str, remedy: str, report: Any) -> None:
        super().__init__(message, remedy)
        self.report = report


def unknown_name(what: str, name: str, known: Iterable[str], hint: str = "") -> InputError:
    """A `hint` takes the place of the list of choices."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    guess = f"did you mean `{nearest[0]}`? " if nearest else ""
    return InputError(f"unknown {what} `{name}`", guess + (hint or f"The choices are {', '.join(choices)}"))


@contextlib.contextmanager
def as_run_error(runtime: str, verb: str) -> Iterator[None]:
    """A runtime's own complaint, on one line and cut to a readable length."""
    try:
        yield
    except RequantError:
        raise
    except Exception as error:  # their exceptions share no base of their own
        cause = re.sub(r"(?m)^(Exception from.*|\[ONNXRuntimeError\] : )", "", str(error))
        raise RunError(f"{runtime} cannot {verb} the model: {' '.join(cause.split())[:400]}") from error
