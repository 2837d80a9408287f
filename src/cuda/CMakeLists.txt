set(SHOAL_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for where nvcc is found")
set(SHOAL_CUDA_ARCHITECTURES 80 90 CACHE STRING
    "GPUs that get machine code. The driver compiles for any other from 7.5 on, at first use")

shoal_layer(
  SOURCES buffer_export.cpp call_queue.cpp call_state.cpp capture.cpp comm_resources.cpp
          communicator.cpp copy_poller.cpp device_pools.cpp executor.cpp ipc_memory.cpp lowering.cpp
          polling.cpp sync_state.cpp
  USES shoal_algorithms shoal_comm ${CMAKE_DL_LIBS})

# The driver does not run under the sanitizers, so their builds are spared the kernels.
if(SHOAL_CUDA STREQUAL AUTO AND NOT SHOAL_SANITIZE)
  find_package(CUDAToolkit 12 QUIET)
elseif(SHOAL_CUDA AND NOT SHOAL_CUDA STREQUAL AUTO)
  find_package(CUDAToolkit 12 REQUIRED)
endif()
set(SHOAL_HAS_CUDA OFF CACHE INTERNAL "")
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  target_sources(shoal_cuda PRIVATE stub/device.cpp)
  return()
endif()

set(SHOAL_HAS_CUDA ON CACHE INTERNAL "")
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
set(targets -gencode=arch=compute_75,code=compute_75)
foreach(gpu ${SHOAL_CUDA_ARCHITECTURES})
  list(APPEND targets -gencode=arch=compute_${gpu},code=sm_${gpu})
endforeach()
# A fused multiply-add would round differently from the CPU kernels.
add_custom_command(
  OUTPUT ${image}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -fatbin -fmad=false -Xfatbin=-compress-all
          ${targets} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
          ${CMAKE_CURRENT_SOURCE_DIR}/driver/kernels.cu -o ${image}
  DEPENDS driver/kernels.cu driver/fused.cuh driver/packs.cuh kernel_args.hpp
          ${PROJECT_SOURCE_DIR}/include/shoal/types.hpp ${PROJECT_SOURCE_DIR}/include/shoal/traits.hpp
  COMMENT "Compiling the CUDA kernels"
  VERBATIM)

target_sources(shoal_cuda PRIVATE driver/api.cpp driver/device.cpp driver/flags.cpp ${image})
set_source_files_properties(driver/device.cpp PROPERTIES
                            OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS SHOAL_KERNEL_IMAGE="${image}")
target_include_directories(shoal_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
