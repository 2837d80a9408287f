add_library(shoal SHARED)
add_library(shoal::shoal ALIAS shoal)
target_include_directories(shoal PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:include>)
target_compile_features(shoal PUBLIC cxx_std_20)
# nodelete: helper threads and exit handlers outlive a dlclose.
target_link_options(shoal PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
set_target_properties(shoal PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# shoal_layer(SOURCES ... USES ...) makes the current folder the library shoal_<folder>, a part of
# libshoal. Its headers are reached through a link in a directory of their own, so a layer can
# include only the layers that it uses.
function(shoal_layer)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  get_filename_component(name ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${name} SYMBOLIC)
  add_library(shoal_${name} STATIC ${ARG_SOURCES})
  target_include_directories(shoal_${name} PUBLIC ${root} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(shoal_${name} PUBLIC ${ARG_USES})
  target_sources(shoal PRIVATE $<TARGET_OBJECTS:shoal_${name}>)
  target_link_libraries(shoal PRIVATE $<BUILD_INTERFACE:shoal_${name}>)
endfunction()

foreach(layer base schedule algorithms select layout kernels fused rank_table bootstrap transport
              engine comm cuda sharded)
  add_subdirectory(${layer})
endforeach()
