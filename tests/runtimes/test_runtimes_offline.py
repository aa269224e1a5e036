"""Importing and running the runtimes opens no socket. Any attempt is made to fail, so nothing can leave."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

SWITCHES = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")
RUNTIMES = [name for name in ("onnxruntime", "openvino") if find_spec(name)]

WATCH_PYTHON = """
import os, sys

def watch(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname", "urllib.Request"):
        os.write(2, f"network: {event} {args}".encode())
        os._exit(3)

sys.addaudithook(watch)
"""
USE_RUNTIMES = f"""
import os, sys
from opconform.api import check
from opconform.backends.registry import open_backend

class SwitchesFirst:
    def find_spec(self, name, path, target=None):
        if name in {RUNTIMES} and not all(os.environ.get(switch) == "1" for switch in {SWITCHES}):
            sys.exit(f"{{name}} is imported with its telemetry on")

sys.meta_path.insert(0, SwitchesFirst())
for name in {RUNTIMES}:
    assert check("conv2d(f32[1,2,4,4], f32[2,2,3,3])", open_backend(name)).status == "pass"
assert sys.modules["openvino_telemetry"] is None
"""

pytestmark = pytest.mark.skipif(not RUNTIMES, reason="needs onnxruntime or openvino")


def run(source, home, *prefix):
    # Without the switches that this process has set, and those by which libraries notice a CI machine.
    env = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")}
    command = [*prefix, sys.executable, "-c", source]
    return subprocess.run(command, env={**env, "HOME": str(home)}, capture_output=True, text=True, timeout=300)


def traced(source, folder):
    """The run, and every internet socket that any thread or child of it asked the kernel for."""
    log = folder / "strace.log"
    done = run(
        source, folder, "strace", "-f", "-qq", "-o", log, "-e", "trace=socket", "-e", "inject=socket:error=EACCES"
    )
    return done, [line for line in log.read_text().splitlines() if "AF_INET" in line] if log.exists() else []


def test_python_code_connects_to_nothing(tmp_path):
    done = run(WATCH_PYTHON + USE_RUNTIMES, tmp_path)
    assert done.returncode == 0, done.stderr
    assert run(WATCH_PYTHON + "import socket; socket.getaddrinfo('127.0.0.1', 0)", tmp_path).returncode == 3


def test_native_code_opens_no_socket(tmp_path):
    if not shutil.which("strace") or traced("pass", tmp_path)[0].returncode:
        pytest.skip("needs strace, and the right to use it")
    assert traced("import ctypes; ctypes.CDLL(None).socket(2, 1, 0)", tmp_path)[1]
    done, sockets = traced(USE_RUNTIMES, tmp_path)
    assert done.returncode == 0, done.stderr
    assert not sockets
