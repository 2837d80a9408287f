"""Jobs of real frameworks, which never name Shoal, give Gloo's results under SHOAL_REPLACE."""

import os

import pytest
import torch
from ranks import ROOT, torchrun

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}
# DeepSpeed's launcher sets this, and its shared-memory operator needs it.
LOCAL = {"LOCAL_SIZE": "2"}
ON_REQUEST = ["hf_accelerate", "hf_tensor_parallel", "lightning_fit", "deepspeed_zero"]
ON_REQUEST += ["deepspeed_inference"]


def results_on(backend, program, folder):
    folder.mkdir()
    variables = os.environ | OFFLINE | LOCAL
    variables["SHOAL_REPLACE"] = "gloo" if backend == "shoal" else ""
    path = ROOT / f"tests/python/frameworks/{program}.py"
    job = torchrun(path, folder, env=variables, cwd=folder, limit=600)
    assert job.stderr.count("shoal: ") == (backend == "shoal"), job.stderr
    backends, results = zip(*(torch.load(folder / f"rank{r}.pt") for r in range(2)), strict=True)
    assert backends == (backend, backend)
    return results


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(
    "program",
    ["hf_trainer", *(pytest.param(name, marks=pytest.mark.on_request) for name in ON_REQUEST)],
)
def test_an_unedited_job_gives_gloos_result(program, tmp_path):
    expected = results_on("gloo", program, tmp_path / "gloo")
    found = results_on("shoal", program, tmp_path / "shoal")
    # A sum of two numbers has the same bits in either order.
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
