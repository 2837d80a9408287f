# A sanitized library cannot be linked into an ordinary program.
if(NOT SHOAL_SANITIZE)
  add_test(NAME Install.TheTreeWorksAfterAMove
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${PROJECT_BINARY_DIR})
  set(tools CMAKE=${CMAKE_COMMAND} CXX=${CMAKE_CXX_COMPILER} "CMAKE_GENERATOR=${CMAKE_GENERATOR}")
  set_tests_properties(Install.TheTreeWorksAfterAMove PROPERTIES ENVIRONMENT "${tools}")
  add_test(NAME Install.TheLibrariesExportOnlyPublicNames
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/exports.sh ${PROJECT_BINARY_DIR})
endif()

shoal_test(abi SOURCES abi_test.cpp USES shoal)
target_compile_definitions(abi_test PRIVATE SHOAL_SOVERSION=$<TARGET_PROPERTY:shoal,SOVERSION>)

# Not built here: this gives clang-tidy and editors the program's flags.
add_library(install_consumer OBJECT EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(install_consumer PRIVATE shoal::shoal)
