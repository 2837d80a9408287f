shoal_test(cuda SANITIZED SOURCES calls_test.cpp failures_test.cpp host_device.cpp rig.cpp
           USES test_support)
# For cuda/device.hpp, the interface that the stand-in implements.
target_include_directories(cuda_test PRIVATE ${PROJECT_BINARY_DIR}/layers/cuda)
