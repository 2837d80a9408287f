include(GoogleTest)

# What the sanitizer presets build and run.
add_custom_target(sanitized_tests)

# shoal_test(NAME [SANITIZERS address thread] SOURCES ... USES ...) makes the GoogleTest program
# NAME_test. A sanitizer's preset builds it only if it is listed.
function(shoal_test name)
  cmake_parse_arguments(ARG "" "" "SANITIZERS;SOURCES;USES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${ARG_USES} GTest::gmock GTest::gtest_main)
  # Tests spend their time in the library, so optimising them further only slows the build.
  target_compile_options(${name}_test PRIVATE $<$<CONFIG:Release>:-O1>)
  string(REGEX MATCH "address|thread" sanitizer "${SHOAL_SANITIZE}")
  if(sanitizer IN_LIST ARG_SANITIZERS)
    add_dependencies(sanitized_tests ${name}_test)
    set(labels PROPERTIES LABELS sanitized)
  endif()
  gtest_discover_tests(${name}_test DISCOVERY_TIMEOUT 60 ${labels})
endfunction()

foreach(suite support kernels schedule explain rank_table bootstrap api failures hosts networks
              encryption fused moe layout ascend cuda cli trace status model install docs soak)
  add_subdirectory(${suite})
endforeach()
