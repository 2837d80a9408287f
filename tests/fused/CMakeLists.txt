shoal_test(fused SANITIZERS address thread
           SOURCES cases.cpp failures_test.cpp float_mode_test.cpp results_test.cpp
           USES test_support ${CMAKE_DL_LIBS})
