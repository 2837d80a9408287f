shoal_test(soak SOURCES ../fused/cases.cpp ../moe/cases.cpp episode.cpp leaks.cpp round.cpp
                        scenario.cpp soak_test.cpp
           USES test_support)
