#pragma once

#define SHOAL_API __attribute__((visibility("default")))
