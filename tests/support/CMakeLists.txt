add_library(test_support STATIC checks.cpp machine.cpp ranks.cpp reference.cpp trial.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_support PUBLIC shoal GTest::gtest Threads::Threads)
target_compile_options(test_support PRIVATE -O1)

add_executable(launched_rank launched_rank.cpp)
target_link_libraries(launched_rank PRIVATE shoal)

# For tests that start programs.
add_library(test_programs INTERFACE)
add_dependencies(test_programs launched_rank shoal_cli)
target_compile_definitions(test_programs INTERFACE SHOAL_COMMAND="$<TARGET_FILE:shoal_cli>"
                                                   LAUNCHED_RANK="$<TARGET_FILE:launched_rank>")
