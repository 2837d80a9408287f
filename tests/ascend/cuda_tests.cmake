# Runs the tests again with SHOAL_DEVICE=cuda, on the stand-in driver and on a GPU.
# These need what only the CPU has: host buffers in calls, saturation, algorithms, matrix products,
# MoE, virtual memory, and waits that compare the ids of sub-communicators.
set(cpu_only *BadArgumentsAreRefused* *AStreamThatTimedOutGoesOn* *WorkInFlightOutlives*
             *OneBufferMayHold* *CallsOnSeveralStreams* *Saturate *ChooseTheAlgorithm* *MatrixProducts*
             *WaitsOnAnotherCommunicator* AclnnMoe.* VirtualMemory.* SubCommunicatorIds.*)
list(JOIN cpu_only : cpu_only)

# Jobs fork, which a process that has started the driver cannot.
foreach(part "Threads;-${cpu_only}:HcclJobs.*" "Jobs;HcclJobs.Start*:HcclJobs.ADead*")
  list(GET part 0 name)
  list(GET part 1 filter)
  add_test(NAME Cuda.Acl${name}/gpu
           COMMAND bash ${PROJECT_SOURCE_DIR}/tests/cuda/if_gpu.sh $<TARGET_FILE:shoal_cli>
                   $<TARGET_FILE:ascend_test> --gtest_filter=${filter})
  set_tests_properties(Cuda.Acl${name}/gpu PROPERTIES ENVIRONMENT SHOAL_DEVICE=cuda SKIP_RETURN_CODE 77)
  add_test(NAME Cuda.Acl${name}OnTheStandInDriver COMMAND ascend_test --gtest_filter=${filter})
  set_tests_properties(Cuda.Acl${name}OnTheStandInDriver PROPERTIES ENVIRONMENT SHOAL_DEVICE=cuda
                       ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/stand_in)
endforeach()
