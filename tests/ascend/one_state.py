"""Loads the six libraries privately, passes handles among them, and exits with work in flight."""

import ctypes
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p

names = ["hccl", "ascendcl", "acl_rt", "nnopbase", "opapi", "msprofiler"]
libraries = [ctypes.CDLL(f"{sys.argv[1]}/lib{name}.so", ctypes.RTLD_LOCAL) for name in names]
hccl, acl = libraries[:2]

assert acl.aclrtSetDevice(3) == 0
for library in libraries:
    device = ctypes.c_int32()
    assert library.aclrtGetDevice(byref(device)) == 0 and device.value == 3

assert hccl.HcclBarrier(None, None) == 2
acl.aclGetRecentErrMsg.restype = ctypes.c_char_p
assert b"HcclBarrier" in acl.aclGetRecentErrMsg()

stream, buffer, comms = c_void_p(), c_void_p(), (c_void_p * 2)()
size = c_size_t(32 << 20)
assert acl.aclrtCreateStream(byref(stream)) == 0
assert acl.aclrtMalloc(byref(buffer), size, 0) == 0
assert hccl.HcclCommInitAll(2, (ctypes.c_int32 * 2)(3, 4), comms) == 0
assert acl.aclrtMemsetAsync(buffer, size, 1, size, None) == 0
assert hccl.HcclAllReduce(buffer, buffer, c_uint64(1), 2, 0, c_void_p(comms[0]), stream) == 0
assert acl.aclrtSynchronizeStreamWithTimeout(stream, 1) == 507046
