/* Where the operator's own project keeps its header. */
#include "../../include/aclnnop/aclnn_all_gather_add.h"
