set(sources cuda_test.cpp failures_test.cpp hccl_test.cpp moe_test.cpp operators_test.cpp
            runtime_test.cpp sub_ids_test.cpp teardown_test.cpp virtual_memory_test.cpp)
if(NOT SHOAL_SANITIZE)
  list(APPEND sources jobs_test.cpp)
  add_test(NAME Ascend.ProgramsBuildAndRunFromAMovedTree
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(Ascend.ProgramsBuildAndRunFromAMovedTree
                       PROPERTIES ENVIRONMENT "CMAKE=${CMAKE_COMMAND};CXX=${CMAKE_CXX_COMPILER}")
endif()
shoal_test(ascend SANITIZERS address thread
           SOURCES ${sources} USES test_support hccl)
# Most of its code is the expansion of assertions. It passes enums that are out of range.
target_compile_options(ascend_test PRIVATE -O0 -fno-sanitize=enum)
if(SHOAL_HAS_CUDA)
  include(cuda_tests.cmake)
endif()
