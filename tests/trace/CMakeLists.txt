find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

add_executable(traced_job traced_job.cpp)
target_link_libraries(traced_job PRIVATE shoal)
target_compile_options(traced_job PRIVATE -O0)

set(programs TEST_SHOAL=$<TARGET_FILE:shoal_cli> TEST_TRACED_JOB=$<TARGET_FILE:traced_job>
             PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cli)
foreach(suite Calls Failures Clocks Folders Log)
  add_test(NAME Trace.${suite} COMMAND Python3::Interpreter -B -m unittest -v test_trace.${suite}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Trace.${suite} PROPERTIES ENVIRONMENT "${programs}" SKIP_RETURN_CODE 77)
endforeach()
