shoal_test(
  explain
  SOURCES explain_test.cpp
  USES test_support test_programs shoal_select shoal_verifier nlohmann_json::nlohmann_json)
# Its time goes into the command, so optimising it only slows the build.
target_compile_options(explain_test PRIVATE -O0)
