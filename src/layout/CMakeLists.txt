shoal_layer(
  SOURCES binding.cpp choice.cpp draw.cpp layout.cpp mesh.cpp pieces.cpp plan.cpp redistribution.cpp
          registry.cpp request.cpp route.cpp rules/arithmetic.cpp rules/rows.cpp rules/shapes.cpp
          syntax.cpp text.cpp
  USES shoal_base)
# Plans are cached, so optimising their making further only slows the build.
if(SHOAL_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL Debug)
  target_compile_options(shoal_layout PRIVATE -O0)
else()
  target_compile_options(shoal_layout PRIVATE -O1)
endif()
