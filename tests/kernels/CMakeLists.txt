shoal_test(kernels SOURCES kernels_test.cpp quantize_test.cpp rows_test.cpp thin_gemm_test.cpp
           weighted_sum_test.cpp USES shoal_kernels)
shoal_test(kernel_bounds SANITIZERS address
           SOURCES bounds_test.cpp USES shoal_kernels)
