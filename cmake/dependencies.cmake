include(FetchContent)

function(shoal_missing what package)
  message(FATAL_ERROR "Shoal needs ${what}. On Debian and Ubuntu, install ${package}.")
endfunction()

# An active conda environment is on PATH, and its headers would shadow the C library's (iconv.h).
# CMAKE_PREFIX_PATH can still name it.
set(not_from_path NO_SYSTEM_ENVIRONMENT_PATH)

# A small library comes from the system if it is there, and otherwise from a pinned release.
macro(shoal_find_or_fetch name version package repository tag)
  find_package(${name} ${version} QUIET ${not_from_path})
  if(NOT ${name}_FOUND)
    message(NOTICE "Fetching ${name} ${tag}. To build offline, install ${package} instead.")
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git
                         GIT_TAG ${tag} GIT_SHALLOW ON SOURCE_SUBDIR no-configure)
    FetchContent_MakeAvailable(${name})
    string(TOLOWER ${name} lower)
    add_subdirectory(${${lower}_SOURCE_DIR} ${${lower}_BINARY_DIR} EXCLUDE_FROM_ALL)
  endif()
endmacro()

find_package(Threads REQUIRED)
shoal_find_or_fetch(fmt 9 libfmt-dev fmtlib/fmt 9.1.0)
shoal_find_or_fetch(nlohmann_json 3.11 nlohmann-json3-dev nlohmann/json v3.11.2)
shoal_find_or_fetch(CLI11 2.1 libcli11-dev CLIUtils/CLI11 v2.1.2)

find_package(hwy 1.0 QUIET ${not_from_path})
if(NOT hwy_FOUND)
  shoal_missing("Highway 1.0 or later" libhwy-dev)
endif()

find_package(PkgConfig QUIET)
if(PkgConfig_FOUND)
  pkg_check_modules(hwloc QUIET IMPORTED_TARGET hwloc>=2.1)
  pkg_check_modules(sodium QUIET IMPORTED_TARGET libsodium)
endif()
if(NOT hwloc_FOUND)
  shoal_missing("hwloc 2.1 or later and pkg-config" "libhwloc-dev and pkg-config")
endif()
if(NOT sodium_FOUND)
  shoal_missing(libsodium libsodium-dev)
endif()

if(SHOAL_BUILD_TESTS)
  find_package(GTest QUIET)
  if(NOT TARGET GTest::gmock)
    shoal_missing("GoogleTest for its tests" "libgtest-dev and libgmock-dev")
  endif()
endif()
