# A sanitized library cannot be linked into an ordinary program.
if(SHOAL_SANITIZE)
  return()
endif()
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

set(tools TEST_BUILD=${PROJECT_BINARY_DIR} CMAKE=${CMAKE_COMMAND} CXX=${CMAKE_CXX_COMPILER}
          "CMAKE_GENERATOR=${CMAKE_GENERATOR}")
foreach(suite References Examples)
  add_test(NAME Manual.${suite} COMMAND Python3::Interpreter -B -m unittest -v test_manual.${suite}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Manual.${suite} PROPERTIES ENVIRONMENT "${tools}")
endforeach()
