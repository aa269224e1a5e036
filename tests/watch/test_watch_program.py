"""A watched program runs as it does alone, however it is written and however it ends."""

import os
import signal
import subprocess
import sys

import pytest
from cli_tools import opconform, results, start, stored, wait_for
from watch_tools import watch, write_program

MANY_FEATURES = """
    import hashlib, random, threading
    from torch.utils.checkpoint import checkpoint
    from torch.utils.data import DataLoader, TensorDataset

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.5))
            self.kept, self.head = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.Dropout(0.5)), nn.Linear(6, 3)

        def forward(self, x):
            x = checkpoint(self.kept, self.stem(x), use_reentrant=False)
            with torch.autocast("cpu", torch.bfloat16):
                return self.head(x).float().mean(1)

    random.seed(0)
    model, digest = Model(), hashlib.sha256()
    optimiser = torch.optim.Adam(model.parameters())
    data = TensorDataset(torch.randn(8, 2, 8), torch.randint(3, (8,)))
    for x, labels in DataLoader(data, 4, shuffle=True, num_workers=1):
        optimiser.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimiser.step()

    def keep(tensor):
        digest.update(tensor.detach().numpy().tobytes())

    def infer():
        with torch.inference_mode():
            keep(torch.cos(model.eval()(x)))

    thread = threading.Thread(target=infer)
    thread.start()
    thread.join()
    keep(torch.compile(torch.sin, backend="eager")(x))
    keep(torch.lgamma(x))
    for each in [*model.state_dict().values(), *(each.grad for each in model.parameters()), torch.rand(3)]:
        keep(each)
    print(digest.hexdigest(), random.random(), sys.argv[1:], input())
"""

STEPS = """
    model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Sequential(nn.Linear(4, 4), nn.Tanh())})
    model.forward = lambda x: model["b"](model["a"](x))
    optimiser = torch.optim.SGD(model.parameters())
    for _ in range(8):
        model(torch.randn(2, 4)).sum().backward()
        optimiser.step()
"""


def test_the_programs_output_random_streams_and_gradients_are_as_without_us(tmp_path):
    program, options = write_program(tmp_path, MANY_FEATURES), {"input": "typed\n"}
    alone = subprocess.run(
        [sys.executable, program, "--out", "x"], cwd=tmp_path, capture_output=True, text=True, check=True, **options
    )
    watched = opconform(tmp_path, "watch", program, "--out", "x", **options)
    assert (watched.returncode, watched.stdout) == (0, alone.stdout), watched.stderr
    judged = {(each.get("module"), each["op"], each.get("backward", False)) for each in results(tmp_path)}
    assert {
        ("stem.2", "relu", True),
        ("kept.1", "gelu", True),
        ("head", "linear", True),
        (None, "cos", False),
    } <= judged
    assert "bf16" in {each["dtype"] for each in results(tmp_path) if each.get("module") == "head"}
    for left_out in ("dropout", "lgamma", "compile"):
        assert left_out in watched.stderr


def test_each_layer_is_judged_in_its_first_three_steps(tmp_path):
    assert watch(tmp_path, STEPS).returncode == 0
    assert [each["step"] for each in results(tmp_path) if each.get("module") == "b.1"] == [1, 1, 2, 2, 3, 3]


def test_steps_and_modules_can_be_chosen(tmp_path):
    assert watch(tmp_path, STEPS, "--steps", "4-7", "--modules", "b").returncode == 0
    chosen = {(each["module"], each["step"]) for each in results(tmp_path)}
    assert chosen == {(module, step) for module in ("b.0", "b.1") for step in range(4, 8)}


def test_the_values_of_judged_calls_do_not_pile_up(tmp_path):
    program = """
        import glob, tempfile
        def waiting():
            return len(glob.glob(tempfile.gettempdir() + "/opconform-*/*/*.npy"))

        layer = nn.Linear(4, 4)
        for step in range(50):
            output = layer(torch.randn(2, 4))
            if step % 2:
                output.backward(output.detach())
        assert waiting()
        deadline = time.monotonic() + 120
        while waiting() > 12 and time.monotonic() < deadline:
            time.sleep(0.1)
            layer(torch.randn(2, 4))
        print(waiting())
    """
    (tmp_path / "tmp").mkdir()
    environment = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    done = opconform(tmp_path, "watch", "--calls", "all", write_program(tmp_path, program), env=environment)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) <= 12
    assert not list((tmp_path / "tmp").glob("opconform-*"))


@pytest.mark.parametrize(
    ("ending", "status", "shown"),
    [
        ("raise KeyError('mine')", 1, "KeyError: 'mine'"),
        ("sys.exit(7)", 7, "status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 128 + signal.SIGKILL, "SIGKILL"),
    ],
)
def test_a_program_that_fails_keeps_its_status_and_what_was_judged(tmp_path, ending, status, shown):
    done = watch(tmp_path, f"nn.Sequential(nn.Linear(3, 3))(torch.ones(3))\n{ending}\n")
    assert done.returncode == status
    assert shown in done.stderr
    assert "opconform/" not in done.stderr.partition("Traceback")[2].partition("KeyError")[0]
    assert ("0", "pass") in [(each.get("module"), each["status"]) for each in results(tmp_path)]
    assert opconform(tmp_path, "report", "--gate").returncode != 0


def test_an_interrupted_program_shows_its_traceback_and_keeps_what_was_judged(tmp_path):
    program = write_program(tmp_path, "torch.tanh(torch.ones(3))\nopen('ready', 'w').close()\ntime.sleep(100)\n")
    process = start(tmp_path, "watch", program, start_new_session=True)
    wait_for((tmp_path / "ready").exists)
    os.killpg(process.pid, signal.SIGINT)
    output, _ = process.communicate(timeout=90)
    assert process.returncode == 130
    assert "KeyboardInterrupt" in output
    assert [each["op"] for each in results(tmp_path)] == ["tanh"]
    assert stored(tmp_path, "run.json")["program_end"] == "the program was interrupted"


def test_a_missing_script_and_one_without_a_covered_call_exit_with_2(tmp_path):
    missing = opconform(tmp_path, "watch", "absent.py")
    assert (missing.returncode, "absent.py" in missing.stderr) == (2, True)
    idle = watch(tmp_path, "torch.lgamma(torch.ones(3))\n")
    assert (idle.returncode, "lgamma" in idle.stderr) == (2, True)


def test_each_rank_of_torchrun_has_its_own_folder(tmp_path):
    program = """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4)))
        model(torch.randn(3 + torch.distributed.get_rank(), 4)).sum().backward()
        torch.distributed.destroy_process_group()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "opconform", "watch", "-j1"]
    done = subprocess.run(
        [*command, write_program(tmp_path, program)],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    for rank in (0, 1):
        cases = [each["case"] for each in results(tmp_path, f"opconform-results/rank{rank}") if each["op"] == "linear"]
        assert len(cases) == 2
        assert all(f"f32[{3 + rank},4]" in case for case in cases)
