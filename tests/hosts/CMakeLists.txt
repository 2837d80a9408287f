shoal_test(hosts
           SOURCES access_test.cpp arithmetic_test.cpp connections_test.cpp delivery_test.cpp
                   faults_test.cpp frames_test.cpp handshake_test.cpp jobs_test.cpp leaving_test.cpp
                   partition_test.cpp start_test.cpp
           USES test_support test_programs shoal_transport)
shoal_test(quantized SANITIZERS address SOURCES quantized_test.cpp USES test_support)
shoal_test(tcp_channels SANITIZERS address thread SOURCES channels_test.cpp
           USES test_support shoal_transport)

# It reads a counter inside libshoal, through inline functions.
shoal_test(copies SOURCES copies_test.cpp USES test_support)
target_include_directories(copies_test
                           PRIVATE $<TARGET_PROPERTY:shoal_comm,INTERFACE_INCLUDE_DIRECTORIES>)
