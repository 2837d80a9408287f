# Puts the installed tree inside the Python package, with the shared libraries that it needs.
if(NOT SKBUILD_PROJECT_VERSION VERSION_EQUAL PROJECT_VERSION)
  message(FATAL_ERROR "pyproject.toml and CMakeLists.txt give different versions.")
endif()

# A wheel cannot hold symbolic links.
set_property(TARGET shoal PROPERTY SOVERSION)
set_target_properties(shoal PROPERTIES INSTALL_RPATH "$ORIGIN")
# RPATH, unlike RUNPATH, also serves the bundled libraries' own dependencies.
target_link_options(shoal PRIVATE LINKER:--disable-new-dtags)
target_link_options(shoal_cli PRIVATE LINKER:--disable-new-dtags)

find_package(Python QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  shoal_missing("Python's headers" python3-dev)
endif()
find_package(pybind11 2.13 CONFIG REQUIRED)
# NO_EXTRAS and -O1 keep the build short. Plans are cached, so no call spends long in here.
file(GLOB core_sources CONFIGURE_DEPENDS python/core/*.cpp)
pybind11_add_module(shoal_python NO_EXTRAS ${core_sources})
target_compile_options(shoal_python PRIVATE -O1)
target_link_libraries(shoal_python PRIVATE shoal)
set_target_properties(shoal_python PROPERTIES OUTPUT_NAME _core INSTALL_RPATH "$ORIGIN/lib")
# RPATH lets conda's Python supply its own C++ library, which a later `import torch` needs.
target_link_options(shoal_python PRIVATE LINKER:--disable-new-dtags)
install(TARGETS shoal_python LIBRARY DESTINATION .)

# The PyTorch adapter is compiled on the user's machine, and needs these. They are not public.
install(DIRECTORY src/support DESTINATION internal FILES_MATCHING PATTERN "*.hpp")

option(SHOAL_BUNDLE "Copy in the shared libraries. Off for a wheel that auditwheel will repair" ON)
if(SHOAL_BUNDLE)
  install(CODE "set(program $<TARGET_FILE:shoal_cli>)")
  install(SCRIPT cmake/bundle.cmake)
endif()
