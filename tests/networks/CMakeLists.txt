# Some tests of one host again, over each network. Left out are those that rest on one host's order
# of rounding, or on seeing a peer's state at once.
set(api "Async.*:Message*:Collectives.IntegersAre*:Collectives.InputParts*:Split.*")
set(failures "Mismatch.OfTheCount*:Mismatch.Between*:Abort.Fails*:Abort.Ends*:Leaving.*")
set(failures_processes "Death.SurvivorsNameTheKilledRankAndShrink:Exit.*")

foreach(transport tcp ucx)
  foreach(suite api failures failures_processes)
    set(name Over.${transport}.${suite})
    if(transport STREQUAL ucx AND NOT SHOAL_UCX_INCLUDE_DIR)
      add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "SHOAL_TRANSPORT=ucx: no libucx-dev")
    else()
      add_test(NAME ${name} COMMAND ${suite}_test --gtest_filter=${${suite}})
    endif()
    set_tests_properties(${name} PROPERTIES
      ENVIRONMENT "SHOAL_TRANSPORT=${transport};UCX_TLS=tcp;UCX_NET_DEVICES=lo"
      SKIP_REGULAR_EXPRESSION "SHOAL_TRANSPORT=ucx: "
      FAIL_REGULAR_EXPRESSION "Running 0 tests")
  endforeach()
endforeach()

shoal_test(ucx SOURCES ucx_test.cpp USES shoal ${CMAKE_DL_LIBS})
