add_executable(
  shoal_cli main.cpp layout.cpp status.cpp text.cpp topology.cpp
  bench/bench.cpp bench/cases.cpp bench/chart.cpp bench/rank_buffers.cpp bench/reference.cpp
  bench/report.cpp bench/timer.cpp
  explain/explain.cpp explain/json.cpp explain/machine_plot.cpp explain/plot.cpp explain/report.cpp
  explain/tables.cpp
  run/environment.cpp run/failures.cpp run/output_prefixer.cpp run/placement.cpp run/processes.cpp
  run/run.cpp run/signals.cpp run/supervisor.cpp
  trace/clocks.cpp trace/perfetto.cpp trace/rank_trace.cpp trace/timeline.cpp trace/trace.cpp)
set_target_properties(shoal_cli PROPERTIES OUTPUT_NAME shoal)
target_link_libraries(shoal_cli PRIVATE shoal shoal_support CLI11::CLI11 fmt::fmt
                                        nlohmann_json::nlohmann_json PkgConfig::hwloc)
target_include_directories(shoal_cli PRIVATE .)
target_compile_definitions(shoal_cli PRIVATE SHOAL_VERSION="${PROJECT_VERSION}")
# The command only parses, starts and prints, so optimising it further only slows the build.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
