add_library(host_device STATIC host_device.cpp kernels.cpp)
# For src/cuda, which has the interface that it implements and the kernels that it runs.
target_include_directories(host_device PUBLIC ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/include
                                              ${PROJECT_BINARY_DIR}/layers/cuda PRIVATE .)
target_compile_options(host_device PRIVATE -O1 -ffp-contract=off -fno-strict-aliasing -Wno-unknown-pragmas)

# Without CUDA's toolkit, the library has no code that would load a driver.
if(NOT SHOAL_HAS_CUDA)
  return()
endif()
find_package(CUDAToolkit 12 REQUIRED)
add_library(stand_in_driver SHARED driver.cpp)
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
target_include_directories(stand_in_driver SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(stand_in_driver PRIVATE -O1)
target_link_libraries(stand_in_driver PRIVATE host_device shoal_base)
target_link_options(stand_in_driver PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
