import os
import subprocess

import pytest
from cli_tools import COMMAND, opconform, results

LINE = "avg_pool2d(f32[1,1,4,4], 2)"


@pytest.mark.parametrize("command", [("run", LINE, "--backend", "cpu"), ("list", LINE), ("list", "no(")])
def test_a_closed_pipe_is_no_verdict(tmp_path, command):
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*COMMAND, *command], cwd=tmp_path, stdout=writer, stderr=writer).returncode == 141
    os.close(writer)


def test_names_need_not_be_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (tmp_path / f"{name}.cases").write_text(LINE)
    (tmp_path / f"{name}.py").write_text("def avg_pool2d(x, k): return x[..., ::k, ::k] + 0")
    done = opconform(tmp_path, "run", f"{name}.cases", "--backend", f"{name}.py", "--out", name)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert results(tmp_path, name)[0]["origin"] == "caf\\udce9.cases:1"
    assert "script:" in done.stdout
