add_library(mock_onednn MODULE mock_onednn.cpp)
set_target_properties(mock_onednn PROPERTIES CXX_VISIBILITY_PRESET default)

shoal_test(fused SANITIZERS address thread
           SOURCES cases.cpp failures_test.cpp float_mode_test.cpp primitives_test.cpp
                   results_test.cpp scaled_cases.cpp scales_test.cpp
           USES test_support ${CMAKE_DL_LIBS})
target_compile_definitions(fused_test PRIVATE MOCK_ONEDNN="$<TARGET_FILE:mock_onednn>")
add_dependencies(fused_test mock_onednn)
