shoal_test(moe SANITIZERS address thread
           SOURCES calls_test.cpp cases.cpp hosts_test.cpp simulation_test.cpp
           USES test_support shoal_moe)
