shoal_test(
  layout
  SANITIZERS address
  SOURCES inference_test.cpp layout_test.cpp operators_test.cpp redistribution_test.cpp samples.cpp
  USES test_support shoal_kernels)

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
add_test(NAME Command.layout COMMAND Python3::Interpreter -B -m unittest -v test_layout_command
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(
  Command.layout
  PROPERTIES ENVIRONMENT "TEST_SHOAL=$<TARGET_FILE:shoal_cli>;PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cli")

add_test(NAME Example.layouts COMMAND shoal_cli run -n 3 $<TARGET_FILE:example_layouts>)
set_tests_properties(Example.layouts PROPERTIES PASS_REGULAR_EXPRESSION
                                                "column 366.*column 322.*Received 416 bytes")
