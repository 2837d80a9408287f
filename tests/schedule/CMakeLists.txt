shoal_test(
  schedule
  SOURCES algorithms_test.cpp hosts_test.cpp jobs.cpp select_test.cpp verifier_test.cpp
  USES shoal_select shoal_verifier)
