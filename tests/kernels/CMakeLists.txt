shoal_test(kernels SOURCES kernels_test.cpp rows_test.cpp USES shoal_kernels)
shoal_test(kernel_bounds SANITIZED SOURCES bounds_test.cpp USES shoal_kernels)
