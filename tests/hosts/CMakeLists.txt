shoal_test(hosts
           SOURCES arithmetic_test.cpp
                   faults_test.cpp frames_test.cpp jobs_test.cpp lines_test.cpp start_test.cpp
           USES test_support test_programs shoal_transport)
