import os
import select
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="needs Linux")
_GIVE_UP_SECONDS = 60

# The child reports its id, and then spins with the interpreter's lock held, as some runtimes do.
HUNG_COMMAND = """if True:
    import sys, requant
    from requant.cli import main
    from requant.execution import child
    from requant.execution import scratch

    def hang(*arguments, **options):
        with scratch.scratch_folder() as folder:
            (folder / "weights").write_bytes(bytes(100))
            spin = "import os; f = open('pid', 'w'); f.write(str(os.getpid())); f.close(); sum(range(10**15))"
            child.call("the runtime", exec, spin, {})

    requant.evaluate = hang
    sys.exit(main("eval model.onnx --samples samples.npz".split()))"""


def eventually(condition):
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize(
    ("send", "name", "status"),
    [("kill", "SIGTERM", 143), ("killpg", "SIGINT", 130), ("kill", "SIGKILL", -9), ("killpg", "SIGKILL", -9)],
)
def test_nothing_outlives_a_command_that_is_stopped(tmp_path, send, name, status):
    (scratch := tmp_path / "temp").mkdir()
    command = subprocess.Popen(
        [sys.executable, "-c", HUNG_COMMAND],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    )
    try:
        assert eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        runtime = os.pidfd_open(int((tmp_path / "pid").read_text()))
        assert list(scratch.glob("requant*/weights"))
        getattr(os, send)(command.pid, getattr(signal, name))
        assert command.wait(_GIVE_UP_SECONDS) == status
    finally:
        command.kill()
    if status > 0:
        assert not list(scratch.glob("requant*"))
    assert select.select([runtime], [], [], _GIVE_UP_SECONDS)[0]
    os.close(runtime)
    assert eventually(lambda: not list(scratch.glob("requant*")))


def test_a_forked_process_leaves_its_parents_files_alone(tmp_path):
    script = """if True:
        import os, pathlib, sys
        from requant.support import janitor
        with janitor.temporary(path := pathlib.Path("scratch")):
            path.touch()
            if not os.fork():
                janitor.clean_up()
                os._exit(0)
            os.wait()
            assert path.exists()
        assert not path.exists()"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == 0
