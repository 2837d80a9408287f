shoal_test(rank_table SANITIZERS address
           SOURCES fuzz_target.cpp reading_test.cpp refusal_test.cpp
           USES shoal_rank_table)
set(SHOAL_REAL_RANK_TABLES ${PROJECT_SOURCE_DIR}/../shared/rank-tables
    CACHE PATH "Other projects' rank tables; their test is skipped if this is absent")
target_compile_definitions(rank_table_test PRIVATE SHOAL_REAL_RANK_TABLES="${SHOAL_REAL_RANK_TABLES}")

add_test(NAME Topology.PrintsRanksOrExitsWithBadInput
         COMMAND ${CMAKE_COMMAND} -DSHOAL=$<TARGET_FILE:shoal_cli>
                 -DTABLE=${CMAKE_CURRENT_BINARY_DIR}/table.json
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/topology_test.cmake)

# For longer runs than the seeded test, configure with CXX=clang++ and
# -DSHOAL_SANITIZE=address,undefined,fuzzer-no-link, and give this program a folder of tables.
if(SHOAL_SANITIZE MATCHES fuzzer)
  add_executable(rank_table_fuzzer fuzz_target.cpp)
  target_link_libraries(rank_table_fuzzer PRIVATE shoal_rank_table)
  target_link_options(rank_table_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
