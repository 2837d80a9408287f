add_executable(shoal_cli main.cpp sizes.cpp)
set_target_properties(shoal_cli PROPERTIES OUTPUT_NAME shoal)
target_link_libraries(shoal_cli PRIVATE shoal shoal_support CLI11::CLI11 fmt::fmt
                                        nlohmann_json::nlohmann_json PkgConfig::hwloc)
target_include_directories(shoal_cli PRIVATE .)
target_compile_definitions(shoal_cli PRIVATE SHOAL_VERSION="${PROJECT_VERSION}")
# The command only parses, starts and prints, so optimising it further only slows the build.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)

foreach(command run bench explain topology layout)
  add_subdirectory(${command})
endforeach()
