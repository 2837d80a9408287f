// What PyTorch's "npu" device tells the C interfaces of its process. These functions are exported
// from libshoal_ascend.so alone, and are not public. Any thread may call them.
#pragma once

extern "C" {

// Lets operators name a `shoal::Communicator`, of which this keeps a copy. It replaces an adopted
// one of the same name and device. Returns an `HcclResult`; `shoal_aclGetRecentErrMsg` says more.
int shoal_adopt_communicator(const void* communicator, const char* name, int device);
// Never waits, and ignores a name that was not adopted.
void shoal_release_communicator(const char* name, int device);

// Gives threads that have no context this device, as torch_npu's own aclrtSetDevice would.
void shoal_use_device(int device);
// Blocks until the work of the device's ACL streams has ended. Their errors are left for ACL's
// calls.
void shoal_finish_device(int device);
}
