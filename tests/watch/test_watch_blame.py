"""`opconform watch` names the layer that is wrong and no other, and hands the fault on."""

import subprocess
import sys

import numpy as np
import pytest
from cli_tools import opconform, results, stored, write_kernels
from watch_tools import failing_layers, watch

MODEL = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet, self.last = (nn.LayerNorm(24) for _ in range(3))
            self.mix, self.act = nn.Linear(24, 24), nn.GELU()

        def forward(self, x):
            return self.last(self.act(self.mix(self.quiet(self.loud(x) * 1e-3))))

    (Model()(torch.randn(6, 24)) * torch.randn(6, 24)).sum().backward()
"""


@pytest.fixture(scope="module")
def two_faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_faults")
    kernels = write_kernels(
        folder,
        """
        def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5):
            return F.layer_norm(input, normalized_shape, weight, bias, eps if input.std() > 0.01 else 0)

        def gelu(input, approximate="none"):
            rough = F.gelu(input, approximate="tanh") * 1.01
            return F.gelu(input.detach(), approximate=approximate) + (rough - rough.detach())
        """,
    )
    return folder, watch(folder, MODEL, "--backend", kernels)


def test_a_fault_on_one_layers_data_and_one_in_a_backward_pass_each_get_their_layer(two_faults):
    folder, done = two_faults
    assert done.returncode == 1
    assert failing_layers(folder) == ["quiet", "act"]
    assert {each.get("backward") for each in results(folder) if each["status"] == "wrong" and each["op"] == "gelu"} == {
        True
    }
    assert sorted(each["modules"] for each in stored(folder, "findings.json")) == [["act"], ["quiet"]]


def test_the_terminal_leads_with_the_first_wrong_layer(two_faults):
    progress = "opconform: "
    first, second, *_ = (line for line in two_faults[1].stderr.splitlines() if line and not line.startswith(progress))
    assert first == "First wrong layer: quiet"
    assert second.strip().startswith("layer_norm, forward pass: wrong, with errors up to")


def test_the_page_lists_the_layers_in_the_order_in_which_they_ran(two_faults):
    page = (two_faults[0] / "opconform-results" / "report.html").read_text()
    table = page[page.index('id="layers"') :]
    places = [table.index(f">{name}<") for name in ("loud", "quiet", "mix", "act", "last")]
    assert places == sorted(places)


def test_a_fault_that_generated_data_shows_becomes_an_ordinary_case_line(two_faults):
    folder, _ = two_faults
    lines = [each["case"] for each in stored(folder, "findings.json")]
    assert not list(folder.rglob("*.npy"))
    again = opconform(folder, "run", *lines, "--backend", "kernels.py", "--no-shrink", "--out", "again")
    assert [each["status"] for each in results(folder, "again")] == ["wrong", "wrong"], again.stdout


def test_a_fault_that_needs_the_real_values_keeps_a_small_slice_that_travels_with_its_script(tmp_path):
    kernels = write_kernels(
        tmp_path,
        """
        def tanh(input):
            return torch.where((input == 0.625) & (input.roll(1) == -2.5), 0, torch.tanh(input))
        """,
    )
    program = """
        x = torch.randn(40, 50)
        x[17, 30:32] = torch.tensor([-2.5, 0.625])
        nn.Sequential(nn.Tanh())(x)
    """
    done = watch(tmp_path, program, "--backend", kernels)
    assert done.returncode == 1
    assert "hold your model's data" in " ".join(done.stderr.split())
    [finding] = stored(tmp_path, "findings.json")
    [data] = finding["data"]
    moved = (tmp_path / "opconform-results").rename(tmp_path / "handed-on")
    assert np.load(moved / data, allow_pickle=False).ravel().tolist() == [-2.5, 0.625]
    script = subprocess.run([sys.executable, moved / finding["repro"]], capture_output=True, text=True, check=False)
    assert script.returncode == 1
    assert "Traceback" not in script.stderr


def test_a_fault_of_the_programs_own_device_is_not_laid_on_the_layers_after_it(tmp_path):
    program = """
        def broken(x):
            return torch.where(x > 1, torch.nan, torch.sigmoid(2 * x) * 2 - 1)

        library = torch.library.Library("aten", "IMPL")
        library.impl("tanh", broken, "CPU")
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Softmax(-1))
        output = model(3 * torch.randn(5, 8))
        assert output.isnan().any()
    """
    done = watch(tmp_path, program)
    assert done.returncode == 1
    assert failing_layers(tmp_path) == ["1"]
    assert len(results(tmp_path)) > 5
    assert "the same values pass in a new process" in " ".join(done.stderr.split())
