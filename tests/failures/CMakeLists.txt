shoal_test(failures SANITIZERS address thread
           SOURCES corners_test.cpp hangs_test.cpp mismatch_test.cpp teardown_test.cpp
           USES test_support)
shoal_test(failures_processes SOURCES deaths_test.cpp exits_test.cpp machine_test.cpp memory_test.cpp
           USES test_support test_programs)
shoal_test(resources SOURCES fork_test.cpp leaks_test.cpp limits_test.cpp sandbox_test.cpp
           USES test_support)
