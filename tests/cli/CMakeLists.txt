find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

add_executable(failing_job failing_job.cpp)
add_library(faulty_library MODULE faulty_library.cpp)
foreach(helper failing_job faulty_library)
  target_link_libraries(${helper} PRIVATE shoal ${CMAKE_DL_LIBS})
  target_compile_options(${helper} PRIVATE -O0)
endforeach()

set(programs TEST_SHOAL=$<TARGET_FILE:shoal_cli> TEST_FAILING_JOB=$<TARGET_FILE:failing_job>
             TEST_FAULTY_LIBRARY=$<TARGET_FILE:faulty_library>
             TEST_STAND_IN=${PROJECT_BINARY_DIR}/stand_in)
foreach(suite main.CommandLine run.Starting run.Pinning run.Labels run.Stopping run.FailureCause
              signals.Signals bench.Output bench.Results bench.BadInput bench.OnGpu)
  add_test(NAME Command.${suite} COMMAND Python3::Interpreter -B -m unittest -v test_${suite}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Command.${suite} PROPERTIES ENVIRONMENT "${programs}")
endforeach()
