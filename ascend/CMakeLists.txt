set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/ascend/lib64)
set(CMAKE_CXX_VISIBILITY_PRESET default)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set(entries ${CMAKE_CURRENT_BINARY_DIR}/entries.cpp)
set(names ${CMAKE_CURRENT_BINARY_DIR}/names.cpp)
include(forward.cmake)
shoal_forward(${entries} ${names})

add_library(shoal_ascend SHARED
            src/bridge.cpp src/errors.cpp src/settings.cpp src/unsupported.cpp
            src/backend/cpu.cpp src/backend/cuda.cpp src/backend/cuda_queue.cpp
            src/acl/allocations.cpp src/acl/context.cpp src/acl/event.cpp src/acl/memory_api.cpp
            src/acl/stream.cpp src/acl/stream_api.cpp src/acl/virtual_memory.cpp
            src/hccl/collectives.cpp src/hccl/communicator.cpp src/hccl/memory_ranges.cpp
            src/aclnn/executor.cpp src/aclnn/moe.cpp src/aclnn/operators.cpp
            src/aclnn/tensor.cpp ${entries})
target_include_directories(shoal_ascend PRIVATE include src)
target_link_libraries(shoal_ascend PRIVATE shoal shoal_support fmt::fmt ${CMAKE_DL_LIBS})
target_compile_definitions(shoal_ascend PRIVATE SHOAL_VERSION="${PROJECT_VERSION}")
target_compile_options(shoal_ascend PRIVATE -fno-semantic-interposition)
if(SHOAL_SANITIZE)
  # In C, any number is a value of an enum.
  target_compile_options(shoal_ascend PRIVATE -fno-sanitize=enum)
endif()
# nodelete: the state, and the library's threads, outlive a dlclose.
target_link_options(shoal_ascend PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(shoal_ascend PROPERTIES LINK_DEPENDS ${exports}
                                              INSTALL_RPATH "$ORIGIN/../../lib")

# Each library that programs link forwards every function to shoal_ascend, so all share one state.
# Symbolic links would not do: a tree that is copied without them would have several states.
add_library(ascend_names OBJECT ${names})
set(libraries hccl ascendcl acl_rt nnopbase opapi msprofiler)
foreach(name IN LISTS libraries)
  add_library(${name} SHARED $<TARGET_OBJECTS:ascend_names>)
  target_include_directories(${name} INTERFACE include)
  target_link_libraries(${name} PRIVATE shoal_ascend)
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN")
endforeach()
# RPATH lets conda's Python supply its own C++ library, which a later `import torch` needs.
foreach(name IN LISTS libraries ITEMS shoal_ascend)
  target_link_options(${name} PRIVATE LINKER:--disable-new-dtags)
endforeach()
add_custom_target(ascend_libraries DEPENDS ${libraries})

install(TARGETS shoal_ascend ${libraries} LIBRARY DESTINATION ascend/lib64)
install(DIRECTORY include op_host DESTINATION ascend)
install(FILES set_env.sh DESTINATION ascend)
