shoal_test(fused SANITIZED SOURCES cases.cpp failures_test.cpp results_test.cpp USES test_support)
