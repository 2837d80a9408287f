# The installed tree as a part of the Python package, with the shared libraries that it needs.
if(NOT SKBUILD_PROJECT_VERSION VERSION_EQUAL PROJECT_VERSION)
  message(FATAL_ERROR "pyproject.toml and CMakeLists.txt give different versions.")
endif()

# A wheel cannot hold symbolic links.
set_property(TARGET shoal PROPERTY VERSION)
set_property(TARGET shoal PROPERTY SOVERSION)
set_target_properties(shoal PROPERTIES INSTALL_RPATH "$ORIGIN")
# RPATH, unlike RUNPATH, also serves what the bundled libraries need in their turn.
target_link_options(shoal PRIVATE LINKER:--disable-new-dtags)
target_link_options(shoal_cli PRIVATE LINKER:--disable-new-dtags)

install(CODE "set(program $<TARGET_FILE:shoal_cli>)")
install(SCRIPT cmake/bundle.cmake)
