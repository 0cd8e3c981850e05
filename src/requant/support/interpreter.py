"""Start another Python process that finds the same packages as this one."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def start_python(*arguments: str, **settings: Any) -> subprocess.Popen[bytes]:
    """`settings` are those of `subprocess.Popen`. It raises `OSError` if no interpreter can be started."""
    search_path = os.pathsep.join(os.path.realpath(path) for path in sys.path)
    return subprocess.Popen([_executable(), "-P", *arguments], env=os.environ | {"PYTHONPATH": search_path}, **settings)


def _executable() -> str:
    """Where Python is frozen or embedded, `sys.executable` is the application, which must not be started again."""
    if getattr(sys, "frozen", False):
        raise FileNotFoundError(errno.ENOENT, "a frozen application has no Python interpreter")
    if Path(sys.executable or "").name.lower().startswith("python"):
        return sys.executable
    name = "python.exe" if os.name == "nt" else f"bin/python{sys.version_info.major}.{sys.version_info.minor}"
    return str(Path(sys.exec_prefix, name))
