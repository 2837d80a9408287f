# With SHOAL_SECOND_UCX naming the prefix of another UCX, the networks "second_*" load that one. The
# links keep the prefix's other libraries out.
set(second_ucx ${CMAKE_CURRENT_BINARY_DIR}/second_ucx)
if(EXISTS "$ENV{SHOAL_SECOND_UCX}/lib/libucp.so.0")
  file(MAKE_DIRECTORY ${second_ucx})
  foreach(name libucp.so.0 libuct.so.0 libucs.so.0 libucm.so.0 ucx)
    file(CREATE_LINK $ENV{SHOAL_SECOND_UCX}/lib/${name} ${second_ucx}/${name} SYMBOLIC)
  endforeach()
endif()

# over(NETWORK PROGRAM NAME FILTER [LABELS...]) runs some of PROGRAM's tests again on a network:
# tcp, or UCX with TCP (ucx), shared memory and cma (ucx_sm), or shared memory alone (ucx_posix).
function(over network program name filter)
  set(test Over.${network}.${name})
  string(REGEX MATCH "tcp|ucx" transport ${network})
  set(ucx_transport tcp)
  if(network MATCHES "_(sm|posix)$")
    set(ucx_transport ${CMAKE_MATCH_1})
  endif()
  set(device lo)
  if(name MATCHES "^hosts")
    set(device eth0)
  endif()
  set(variables SHOAL_TRANSPORT=${transport} UCX_TLS=${ucx_transport} UCX_NET_DEVICES=${device})
  if(network MATCHES "^second_")
    list(APPEND variables LD_LIBRARY_PATH=${second_ucx} EXPECTED_UCX=${second_ucx})
  endif()
  if(transport STREQUAL "ucx" AND NOT SHOAL_UCX_INCLUDE_DIR)
    add_test(NAME ${test} COMMAND ${CMAKE_COMMAND} -E echo "SHOAL_TRANSPORT=ucx: no libucx-dev")
  elseif(network MATCHES "^second_" AND NOT EXISTS ${second_ucx}/libucp.so.0)
    add_test(NAME ${test} COMMAND ${CMAKE_COMMAND} -E echo "SHOAL_TRANSPORT=ucx: no SHOAL_SECOND_UCX")
  else()
    string(REPLACE ";" ":" filter "${filter}")
    add_test(NAME ${test} COMMAND ${program}_test --gtest_filter=${filter})
  endif()
  set_tests_properties(${test} PROPERTIES
    ENVIRONMENT "${variables}"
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
  over(${transport} moe experts "Moe.*")
endforeach()
over(tcp failures_processes groups "Machine.FiveThousand*;Shrink.SurvivorsAgree*")

# TCP meets all of these in tests/hosts.
set(hosts Hosts.*UnequalAndInterleaved* Hosts.LargeSends* RemoteDeath.* RemoteExit.* RemoteMismatch.*
          RemoteAbort.* Link.CutDuring* Link.ThatLoses* Strays.* Delivery.* Partition.OfTwo*
          Partition.ThatHeals* Quorum.*)
over(ucx hosts hosts "${hosts}")
over(ucx quantized hosts_quantized "*ManyPasses*;*LongChunks*")
over(ucx moe hosts_of_experts "MoeHosts.Are*")

shoal_test(ucx SOURCES ucx_test.cpp USES shoal ${CMAKE_DL_LIBS})
shoal_test(ucx_channels SANITIZERS address SOURCES ucx_channel_test.cpp
           USES test_support shoal_transport)
shoal_test(ucx_rendezvous SOURCES ucx_rendezvous_test.cpp USES test_support)

over(second_ucx ucx loading "*")
foreach(network ucx_sm ucx_posix second_ucx second_ucx_sm)
  over(${network} ucx_channels channels "*")
  over(${network} ucx_rendezvous rendezvous "*")
endforeach()
foreach(network ucx ucx_sm second_ucx second_ucx_sm)
  over(${network} copies copies "*")
endforeach()
over(ucx failures_processes machine "Machine.FiveHundred*;Machine.ARankThatWaits*;Death.IsSeenWhileTheRanksF*")
foreach(network ucx_sm second_ucx second_ucx_sm)
  over(${network} api quick_calls "${quick_calls}")
  over(${network} failures quick_faults "${quick_faults};Abort.*")
endforeach()
