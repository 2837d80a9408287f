add_subdirectory(stand_in)
shoal_test(cuda SANITIZERS address thread
           SOURCES calls_test.cpp failures_test.cpp fused_test.cpp hosts_test.cpp
           memory_test.cpp queued_test.cpp rig.cpp system_test.cpp USES host_device test_support)

# The tests for a GPU, on the stand-in driver: that runs src/cuda/driver too.
if(TARGET stand_in_driver)
  set(chosen AFreedAddress OneRankCanSend ACallReturns EveryTypeIsAdded AbsentRank KilledRank AFaultOn
             NoMemoryIsFreed AKernelThatIsQueued NoCallBreaks)
  list(TRANSFORM chosen REPLACE ".+" "*\\0*/gpu")
  list(JOIN chosen : filter)
  add_test(NAME Cuda.OnTheStandInDriver COMMAND cuda_test --gtest_filter=${filter}:*DefaultStreams*:*ADriverThatLacks*)
  set_tests_properties(Cuda.OnTheStandInDriver PROPERTIES FAIL_REGULAR_EXPRESSION SKIPPED
                       ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/stand_in)
endif()
