add_library(shoal SHARED)
add_library(shoal::shoal ALIAS shoal)
target_include_directories(shoal PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:include>)
target_compile_features(shoal PUBLIC cxx_std_20)
# nodelete: helper threads and exit handlers outlive a dlclose.
target_link_options(shoal PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
# Raise SOVERSION when a public struct's layout changes. tests/install/abi_test.cpp holds the layouts.
set_target_properties(shoal PROPERTIES SOVERSION 1)

# Sets `result` to an include directory that holds only a link to the current folder. So a layer can
# include only the layers that it uses.
function(shoal_layer_root result)
  get_filename_component(name ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${name} SYMBOLIC)
  set(${result} ${root} PARENT_SCOPE)
endfunction()

# shoal_layer(SOURCES ... USES ...) makes the current folder the library shoal_<folder>, a part of
# libshoal.
function(shoal_layer)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  get_filename_component(name ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  shoal_layer_root(root)
  add_library(shoal_${name} STATIC ${ARG_SOURCES})
  target_include_directories(shoal_${name} PUBLIC ${root} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(shoal_${name} PUBLIC ${ARG_USES})
  target_sources(shoal PRIVATE $<TARGET_OBJECTS:shoal_${name}>)
  target_link_libraries(shoal PRIVATE $<BUILD_INTERFACE:shoal_${name}>)
endfunction()

set(layers support base schedule algorithms settings select layout kernels fused moe call rank_table
           bootstrap transport engine comm cuda sharded)
if(SHOAL_SANITIZE STREQUAL thread)
  list(REMOVE_ITEM layers layout sharded)  # None of the tests under that sanitizer uses them.
endif()
foreach(layer IN LISTS layers)
  add_subdirectory(${layer})
endforeach()
