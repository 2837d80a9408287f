/* Programs include this name for the contents of acl_meta.h. */
#ifndef SHOAL_ACLNN_BASE_H_
#define SHOAL_ACLNN_BASE_H_

#include "acl_meta.h"

#endif
