shoal_test(bootstrap SANITIZERS address thread
           SOURCES bootstrap_test.cpp fuzz_target.cpp user_secret_test.cpp
           USES shoal_bootstrap)

# For longer runs than the seeded test, configure with CXX=clang++ and
# -DSHOAL_SANITIZE=address,undefined,fuzzer-no-link, and give this program an empty folder.
if(SHOAL_SANITIZE MATCHES fuzzer)
  add_executable(bootstrap_fuzzer fuzz_target.cpp)
  target_link_libraries(bootstrap_fuzzer PRIVATE shoal_bootstrap)
  target_link_options(bootstrap_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
