// Marks what libshoal exports. Every other symbol is hidden.
#pragma once

#define SHOAL_API __attribute__((visibility("default")))
