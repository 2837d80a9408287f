shoal_test(hosts SOURCES faults_test.cpp jobs_test.cpp USES test_support shoal_transport)
