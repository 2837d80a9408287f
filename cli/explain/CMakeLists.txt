set(sources explain.cpp json.cpp plot.cpp report.cpp text.cpp)
target_sources(shoal_cli PRIVATE ${sources})
# These only print, so optimising them only slows the build.
set_source_files_properties(${sources} TARGET_DIRECTORY shoal_cli PROPERTIES COMPILE_OPTIONS -O0)
