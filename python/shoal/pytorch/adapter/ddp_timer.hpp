// Lets DistributedDataParallel time its steps on an npu. With no timer, every job would warn.
#pragma once

namespace shoal::pytorch {

void register_npu_ddp_timer();

}  // namespace shoal::pytorch
