shoal_layer(
  SOURCES binding.cpp draw.cpp layout.cpp mesh.cpp operator_call.cpp pieces.cpp plan.cpp
          redistribution.cpp registry.cpp reshaping.cpp rule_parser.cpp rules/arithmetic.cpp
          rules/indexing.cpp rules/rows.cpp rules/shapes.cpp rules/windows.cpp search.cpp
          step_transfers.cpp text.cpp
  USES shoal_base)
# Plans are cached, so optimising this code further only slows the build.
if(SHOAL_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL Debug)
  target_compile_options(shoal_layout PRIVATE -O0)
else()
  target_compile_options(shoal_layout PRIVATE -O1)
endif()
