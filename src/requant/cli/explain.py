"""requant explain"""

from pathlib import Path

from requant.cli.terminal import say, working
from requant.report.pages import index_lines, page_lines, pages
from requant.support.errors import InputError


def explain(subject: str | None = None, name: str | None = None, /, *, target: str = "ort-cpu") -> None:
    """Describe a finding, or show where a tensor's scale and zero point come from.

    Args:
        subject: The code of a finding, or a model. With neither, all findings are listed.
        name: A tensor or a node of the model. Three dots stand for any text.
        target: Where the model will run.
    """
    if subject is None:
        say(index_lines())
    elif name is None:
        if subject not in pages() and (subject.endswith(".onnx") or Path(subject).is_file()):
            raise InputError(f"which tensor or node of {subject}?", "give its name after the model")
        say(list(page_lines(subject)))
    else:
        with working():
            from requant.inspection.explain import explain

            lines = explain(Path(subject), name, target)
        say(lines)
