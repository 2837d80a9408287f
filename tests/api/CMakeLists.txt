shoal_test(api SANITIZERS address thread
           SOURCES arguments_test.cpp arithmetic_test.cpp async_test.cpp collectives_test.cpp
                   groups_test.cpp messages_test.cpp threads_test.cpp
           USES test_support)

shoal_test(levels SANITIZERS address SOURCES levels_test.cpp USES test_support)

shoal_test(api_processes SOURCES launchers_test.cpp processes_test.cpp start_test.cpp
           USES test_support test_programs)
add_dependencies(api_processes_test example_all_reduce example_groups example_shrink)
target_compile_definitions(api_processes_test
                           PRIVATE EXAMPLES="$<TARGET_FILE_DIR:example_all_reduce>/example_")
