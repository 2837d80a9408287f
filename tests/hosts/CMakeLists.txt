shoal_test(hosts
           SOURCES access_test.cpp arithmetic_test.cpp connections_test.cpp delivery_test.cpp
                   faults_test.cpp frames_test.cpp handshake_test.cpp jobs_test.cpp leaving_test.cpp
                   partition_test.cpp start_test.cpp
           USES test_support test_programs shoal_transport)
