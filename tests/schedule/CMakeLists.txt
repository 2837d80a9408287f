shoal_test(
  schedule
  SOURCES algorithms_test.cpp hosts_test.cpp jobs.cpp levels_test.cpp select_test.cpp
          verifier_test.cpp
  USES shoal_select shoal_plan_verifier)

# Like shoal_verifier, this proof is run by the tests and stays out of libshoal.
add_library(shoal_plan_verifier STATIC EXCLUDE_FROM_ALL plan_verifier.cpp)
target_link_libraries(shoal_plan_verifier PUBLIC shoal_engine shoal_verifier)
shoal_test(plan SOURCES plan_test.cpp USES shoal_plan_verifier)
