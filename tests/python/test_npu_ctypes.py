"""Clients that mix PyTorch with the Ascend C interfaces, which they load through ctypes."""

import ctypes
import shutil
import time
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p

import pytest
import shoal
import torch
import torch.distributed as dist
from npus import on_npus, start_npu, with_npu
from ranks import run_job

ACL_FLOAT16, ACL_FORMAT_ND, HCCL_DATA_TYPE_FP32, ACLNN_ERR_PARAM_INVALID = 1, 2, 4, 161002


def load(prefix=shoal._PREFIX):
    acl = ctypes.CDLL(str(prefix / "ascend/lib64/libopapi.so"))
    acl.aclCreateTensor.restype = c_void_p
    acl.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return acl


def ok(acl, code):
    assert code == 0, acl.aclGetRecentErrMsg()


def new_stream(acl):
    stream = c_void_p()
    ok(acl, acl.aclrtCreateStream(byref(stream)))
    return stream


def name_of(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank()).encode()


def part_of(rank):
    return (torch.arange(240 * 256).reshape(240, 256) % 251 + 300 * rank).half()


def plan(acl, name, *tensors):
    """The status and the executor of an AllGatherAdd."""

    def view(tensor):
        shape, two = (c_int64 * 2)(*tensor.shape), c_uint64(2)
        data = c_void_p(tensor.data_ptr())
        layout = None, c_int64(0), ACL_FORMAT_ND, shape, two
        return c_void_p(acl.aclCreateTensor(shape, two, ACL_FLOAT16, *layout, data))

    a, b, out = map(view, tensors)
    executor = c_void_p()
    status = acl.aclnnAllGatherAddGetWorkspaceSize(
        a, b, name, c_int64(2), out, None, byref(c_uint64()), byref(executor)
    )
    return status, executor


def operands():
    addend = torch.full((480, 256), 7.0).half().npu()
    return part_of(dist.get_rank()).npu(), addend, torch.zeros_like(addend)


def check_all_gather_add(acl, name, stream):
    tensors = operands()
    status, executor = plan(acl, name, *tensors)
    ok(acl, status)
    # A call that did not block would leave rank 0 without its result.
    time.sleep(0.05 * dist.get_rank())
    ok(acl, acl.aclnnAllGatherAdd(None, c_uint64(0), executor, stream))
    assert torch.equal(tensors[2].cpu(), torch.cat([part_of(0), part_of(1)]) + 7)


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("chip", ["", "Ascend910B2"])
def test_a_groups_name_works_on_any_stream_until_the_group_ends(chip, monkeypatch):
    def body():
        torch.npu.set_device(dist.get_rank())
        acl, group = load(), dist.new_group([0, 1])
        streams = new_stream(acl), None, c_void_p(torch.npu.current_stream().npu_stream)
        name = name_of(group)
        for stream in streams:
            check_all_gather_add(acl, name, stream)
            dist.barrier(group)
        ok(acl, acl.aclrtSetDevice(dist.get_rank()))
        check_all_gather_add(acl, name, None)
        dist.destroy_process_group(group)
        assert plan(acl, name, *operands())[0] == ACLNN_ERR_PARAM_INVALID
        assert b"no communicator is called" in acl.aclGetRecentErrMsg()

    monkeypatch.setenv("SHOAL_SOC", chip)
    run_job(body, 2, "hccl", prepare=start_npu)


@pytest.mark.usefixtures("first_use")
def test_the_name_reaches_another_trees_libraries(tmp_path):
    shutil.copytree(shoal._PREFIX / "ascend/lib64", tmp_path / "ascend/lib64")

    def body():
        acl = load(tmp_path)
        name = name_of(dist.group.WORLD)
        check_all_gather_add(acl, name, new_stream(acl))
        with open("/proc/self/maps") as maps:
            assert len({line.split()[-1] for line in maps if "libshoal_ascend" in line}) == 2

    run_job(body, 2, "hccl", prepare=start_npu)


@on_npus(2)
def test_a_clients_own_communicator_is_ordered_with_pytorch():
    acl, rank = load(), dist.get_rank()
    ok(acl, acl.aclrtSetDevice(torch.npu.current_device()))
    root = ctypes.create_string_buffer(4108)
    ok(acl, acl.HcclGetRootInfo(root))
    dist.broadcast_object_list(roots := [root.raw])
    comm = c_void_p()
    ok(acl, acl.HcclCommInitRootInfo(2, roots[0], rank, byref(comm)))
    for stream in (c_void_p(torch.npu.current_stream().npu_stream), new_stream(acl)):
        data = torch.arange(5.0, device="npu") * (rank + 1)
        address = c_void_p(data.data_ptr())
        time.sleep(0.05 * rank)
        arguments = address, address, c_uint64(5), HCCL_DATA_TYPE_FP32, 0
        ok(acl, acl.HcclAllReduce(*arguments, comm, stream))
        if stream.value is not None:
            torch.npu.synchronize()
        assert data.tolist() == [0, 3, 6, 9, 12]
    ok(acl, acl.HcclCommDestroy(comm))


@with_npu
def test_threads_get_pytorchs_device_once_it_has_one():
    acl, device = load(), ctypes.c_int32()
    assert acl.aclrtGetDevice(byref(device)) == 107002
    torch.npu.set_device(5)
    ok(acl, acl.aclrtGetDevice(byref(device)))
    assert device.value == 5
    data = torch.zeros(8 << 20, dtype=torch.uint8, device="npu")
    size = c_size_t(data.numel())
    ok(acl, acl.aclrtMemsetAsync(c_void_p(data.data_ptr()), size, 3, size, None))
    assert data[-1].item() == 3


def test_python_knows_the_chip(monkeypatch):
    from shoal._core import check_chip_moe, soc_name

    monkeypatch.delenv("SHOAL_SOC", raising=False)
    assert soc_name() == "Ascend910B3"
    check_chip_moe("dispatch", "float32", 9999, 99, 7, 4096, 0, 0)
    monkeypatch.setenv("SHOAL_SOC", "Ascend910_9382")
    assert soc_name() == "Ascend910_9382"
    check_chip_moe("dispatch", "bfloat16", 512, 8, 1024, 64, 2, 1)
    with pytest.raises(
        shoal.Error, match=r"dispatch: Ascend910_9382.* at most 512 tokens, not 513"
    ):
        check_chip_moe("dispatch", "bfloat16", 513, 8, 1024, 64, 2, 1)
    monkeypatch.setenv("SHOAL_SOC", "Ascend310")
    with pytest.raises(shoal.Error, match="not a valid SHOAL_SOC"):
        soc_name()
