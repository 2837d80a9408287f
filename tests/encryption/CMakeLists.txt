if(NOT SHOAL_OPENSSL_INCLUDE_DIR)
  add_test(NAME Encryption COMMAND ${CMAKE_COMMAND} -E echo "no libssl-dev")
  set_tests_properties(Encryption PROPERTIES SKIP_REGULAR_EXPRESSION "no libssl-dev")
  return()
endif()

shoal_test(tls_streams SANITIZERS address SOURCES stream_test.cpp
           USES shoal_transport ${CMAKE_DL_LIBS})
shoal_test(encryption SOURCES process_test.cpp start_test.cpp traffic_test.cpp
           USES test_support ${CMAKE_DL_LIBS})
# libshoal must call this program's sendmsg.
set_target_properties(encryption_test PROPERTIES ENABLE_EXPORTS ON)

# over_tls(PROGRAM NAME FILTER...) runs some of PROGRAM's tests again with encryption.
function(over_tls program name)
  string(REPLACE ";" ":" filter "${ARGN}")
  set(variables SHOAL_ENCRYPT=1 HOME=${CMAKE_CURRENT_BINARY_DIR})
  if(NOT program MATCHES "hosts|quantized")
    list(APPEND variables SHOAL_TRANSPORT=tcp)
  endif()
  add_test(NAME Over.tls.${name} COMMAND ${program}_test --gtest_filter=${filter})
  set_tests_properties(Over.tls.${name} PROPERTIES
    ENVIRONMENT "${variables}"
    SKIP_REGULAR_EXPRESSION "the right to make network namespaces"
    FAIL_REGULAR_EXPRESSION "Running 0 tests")
endfunction()

over_tls(api calls Async.ACallback* Messages.* Message.ABatch*)
over_tls(failures faults Mismatch.OfTheRoot* Abort.Ends* Leaving.* Shrink.Drops*)
over_tls(failures_processes processes Exit.* Machine.AForked*)
over_tls(hosts hosts Hosts.LargeSends* RemoteDeath.* RemoteExit.* Strays.*)
over_tls(quantized quantized *ManyPasses*)
