target_sources(shoal_cli PRIVATE bench.cpp cases.cpp chart.cpp meter.cpp reference.cpp report.cpp
                                 shape.cpp)
# These only print, so optimising them only slows the build.
set_source_files_properties(chart.cpp report.cpp TARGET_DIRECTORY shoal_cli
                            PROPERTIES COMPILE_OPTIONS -O0)
