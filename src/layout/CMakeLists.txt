shoal_layer(
  SOURCES binding.cpp choice.cpp draw.cpp layout.cpp mesh.cpp pieces.cpp plan.cpp redistribution.cpp
          registry.cpp request.cpp route.cpp rules/arithmetic.cpp rules/rows.cpp rules/shapes.cpp
          syntax.cpp text.cpp
  USES shoal_base)
# Plans are cached, so optimising their making further only slows the build.
target_compile_options(shoal_layout PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
