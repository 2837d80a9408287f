shoal_test(cuda SANITIZED SOURCES calls_test.cpp failures_test.cpp host_device.cpp rig.cpp
           USES test_support)
# The stand-in uses names that the tests have from the public headers.
set_source_files_properties(host_device.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# For cuda/device.hpp, the interface that the stand-in implements.
target_include_directories(cuda_test PRIVATE ${PROJECT_BINARY_DIR}/layers/cuda)
