#ifndef SHOAL_ACLNN_BASE_H_
#define SHOAL_ACLNN_BASE_H_

#include "acl_meta.h"

#endif
