shoal_test(status SOURCES status_test.cpp stragglers_test.cpp USES test_support test_programs)
