# The benchmark is a program like any user's, on the CUDA runtime.
find_package(CUDAToolkit 12 QUIET)
if(CUDAToolkit_FOUND)
  add_executable(cuda_bench cuda_bench.cpp)
  target_link_libraries(cuda_bench PRIVATE shoal CUDA::cudart_static Threads::Threads)
endif()
