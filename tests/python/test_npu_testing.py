"""What torch_npu's own tests rely on: `torch_npu.testing`, and queues that outlive their ranks."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from npus import FOLDER, with_npu
from ranks import command


@with_npu
def test_assert_equal_fails_exactly_when_values_or_shapes_differ():
    from torch_npu.testing.testcase import TestCase

    case, x, nan = TestCase(), torch.tensor([1.0, 2.0]), torch.tensor([torch.nan, torch.inf])
    for same in (
        (x.npu(), x.long()),
        (x + 9e-6, x.numpy()),
        (x, x + 0.4, 0.5),
        ([x, (x.bfloat16(), "a")], (x, [[1, 2], "a"])),
        ({"k": x[:1]}, {"k": 1}),
        (nan, nan.half()),
        (x.shape, [2]),
        (None, None),
    ):
        case.assertEqual(*same)
        with pytest.raises(AssertionError):
            case.assertNotEqual(*same)
    for different in (
        (x.npu(), x + 2e-5),
        (x * 1e6, x * 1e6 + 1),
        (x, x + 0.6, 0.5),
        (x, x[None]),
        (x[:0], x),
        (x, nan),
        (nan, -nan),
        (x * 1j, x * 2j),
        (x > 1, x > 0),
        (torch.tensor(2**60), torch.tensor(2**60 + 1)),
        (torch.tensor([0]).byte(), 256),
        (x * 0 + 1, 1),
        ([x, [x]], [x, [x + 1]]),
        ([x], [x, x]),
        ({"k": x}, {"j": x}),
        ({"k": x}, {"k": -x}),
        (x, None),
        ("a", "b"),
    ):
        case.assertNotEqual(*different)
        with pytest.raises(AssertionError):
            case.assertEqual(*different)
    with pytest.raises(AssertionError, match=r"2.0 != 4.0 at \[1\].*rank 3"):
        case.assertEqual(x, 2 * x, "rank 3")


@with_npu
def test_assert_rtol_equal_allows_only_its_fraction_of_misses():
    from torch_npu.testing.testcase import TestCase

    compare, x = TestCase().assertRtolEqual, torch.ones(20_000)

    def spoilt(count, value=2.0):
        return x.index_fill(0, torch.arange(count), value)

    for close in (
        (x.npu(), spoilt(2)),
        (x * 1e6, x * 1.00005e6),
        (x.numpy() * 0, x.numpy() * 5e-5),
        (x.half(), spoilt(20).half()),
        ([x], [x * 1.05], 0.1),
    ):
        compare(*close)
    for far in (
        (x.npu(), spoilt(3)),
        (x, spoilt(3, torch.nan)),
        (x, spoilt(3, torch.inf)),
        (x * 1e6, x * 1.0002e6),
        (x.numpy() * 0, x.numpy() * 2e-4),
        (x.half(), spoilt(21).half()),
        (x, x.double()),
        (x, x[None]),
        (x[:3].int(), spoilt(1)[:3].int()),
        ([x], [x, x]),
    ):
        with pytest.raises(AssertionError):
            compare(*far)


@with_npu
def test_run_tests_skips_by_chip_version_and_device_count_and_reports_a_failure():
    os.environ["SHOAL_SOC"] = "Ascend910B3"
    import torch_npu
    from torch_npu.testing import common_distributed, common_utils, testcase

    ran = []

    def with_test(name, decorator):
        return decorator(lambda self: ran.append(name))

    class Cases(testcase.TestCase):
        test_a = with_test("a", common_utils.SupportedDevices(["Ascend950", "Ascend910B"]))
        test_b = with_test("b", common_utils.SupportedDevices(["Ascend910_93"]))
        test_c = with_test("c", common_utils.SkipIfNotGteCANNVersion("9.0.RC1"))
        test_d = with_test("d", common_utils.SkipIfNotGteCANNVersion("10.0.0"))
        test_e = with_test("e", common_distributed.skipIfUnsupportMultiNPU(8))
        test_f = with_test("f", common_distributed.skipIfUnsupportMultiNPU(9))

        def test_wrong(self):
            self.assertEqual(torch.ones(1), torch.zeros(1))

    sys.modules["__main__"].Cases, sys.argv = Cases, ["cases"]
    with pytest.raises(SystemExit) as exit:
        testcase.run_tests()
    assert (exit.value.code, ran) == (1, ["a", "c", "e"])

    on_cpu, on_npu = common_utils.create_common_tensor([np.float16, 29, [40, 3]], -2, 5)
    assert torch.equal(on_cpu.npu(0), on_npu) and torch_npu.get_npu_format(on_npu) == 29
    assert (on_cpu.dtype, on_cpu.shape) == (torch.float16, (40, 3))
    assert -2 <= on_cpu.min() < 0 and 3 < on_cpu.max() <= 5


@pytest.mark.usefixtures("first_use")
def test_queued_tensors_outlive_their_rank_and_leave_no_file(tmp_path):
    path = os.pathsep.join([str(FOLDER), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": path, "TMPDIR": str(tmp_path)}
    program = Path(__file__).parent / "programs/npu_queues.py"
    parent = int(command(sys.executable, program, env=variables).stdout)
    assert not [*Path("/dev/shm").glob(f"shoal-queued-*-{parent}-*"), *tmp_path.glob("pymp*")]
