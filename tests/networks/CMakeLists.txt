# over(TRANSPORT PROGRAM NAME FILTER [LABELS...]) runs some of PROGRAM's tests again on a network.
function(over transport program name filter)
  set(test Over.${transport}.${name})
  if(transport STREQUAL "ucx" AND NOT SHOAL_UCX_INCLUDE_DIR)
    add_test(NAME ${test} COMMAND ${CMAKE_COMMAND} -E echo "SHOAL_TRANSPORT=ucx: no libucx-dev")
  else()
    string(REPLACE ";" ":" filter "${filter}")
    add_test(NAME ${test} COMMAND ${program}_test --gtest_filter=${filter})
  endif()
  set(device lo)
  if(program STREQUAL "hosts")
    set(device eth0)
  endif()
  set_tests_properties(${test} PROPERTIES
    ENVIRONMENT "SHOAL_TRANSPORT=${transport};UCX_TLS=tcp;UCX_NET_DEVICES=${device}"
    SKIP_REGULAR_EXPRESSION "SHOAL_TRANSPORT=ucx: ;the right to make network namespaces"
    FAIL_REGULAR_EXPRESSION "Running 0 tests"
    LABELS "${ARGN}")
endfunction()

# These also run under the sanitizers.
set(quick_calls Async.ACallback* Messages.* Message.ABatch* Collectives.IntegersAre*)
set(quick_faults Mismatch.OfTheRoot* Abort.Ends* Leaving.* Shrink.Drops* Teardown.*)
# These take seconds each.
set(slow_calls *ForOneToNineRanks *ForManyRanks *WithEveryForcedAlgorithm)
set(slow_faults RandomCalls.* Timeout.Comes* Timeout.Counts*)
# It tells algorithms apart by their rounding, and on a network the tests' floats need none.
set(by_rounding Subgroup.InheritsTheAlgorithm*)
# A rank shares out only the calls within its host.
set(in_one_host WorkerThreads.*)
set(processes Death.SurvivorsNameTheKilledRankAndShrink Death.Reaches* Shrink.CanBe* Shrink.OfAGrid* Exit.*
              Mismatch.* Machine.AForked* Machine.ARealLimit*)

foreach(transport tcp ucx)
  over(${transport} api quick_calls "${quick_calls}" sanitized)
  over(${transport} failures quick_faults "${quick_faults}" sanitized)
  over(${transport} api calls "-${quick_calls};${slow_calls};${by_rounding};${in_one_host}")
  over(${transport} failures faults "-${quick_faults};${slow_faults}")
  over(${transport} failures_processes processes "${processes}")
endforeach()
over(tcp failures_processes groups "Machine.FiveThousand*;Shrink.SurvivorsAgree*")

# TCP meets all of these in tests/hosts.
set(hosts Hosts.*UnequalAndInterleaved* Hosts.LargeSends* RemoteDeath.* RemoteExit.* RemoteMismatch.*
          RemoteAbort.* Link.CutDuring* Link.ThatLoses* Strays.* Delivery.* Partition.OfTwo*
          Partition.ThatHeals* Quorum.*)
over(ucx hosts hosts "${hosts}")

shoal_test(ucx SOURCES ucx_test.cpp USES shoal ${CMAKE_DL_LIBS})
