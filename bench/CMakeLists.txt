# Each mpi.cpp is built by harness/mpis.py, once for each MPI that it finds.
add_executable(grid_shoal grid/shoal.cpp)
target_link_libraries(grid_shoal PRIVATE shoal Threads::Threads)

add_executable(grid_yardstick grid/yardstick.cpp)
target_compile_options(grid_yardstick PRIVATE -march=native -Wno-psabi)

add_executable(fused_add fused/add.cpp)
target_link_libraries(fused_add PRIVATE shoal)
add_executable(fused_matmul fused/matmul.cpp)
target_link_libraries(fused_matmul PRIVATE shoal ${CMAKE_DL_LIBS})

add_executable(quantized_all_reduce quantized/all_reduce.cpp)
target_link_libraries(quantized_all_reduce PRIVATE shoal)

add_executable(hccl_cost ascend/cost.cpp)
target_link_libraries(hccl_cost PRIVATE shoal hccl Threads::Threads)

add_subdirectory(cuda)

add_executable(layout_inference layouts/inference.cpp)
target_link_libraries(layout_inference PRIVATE shoal)

add_executable(scale scale/scale.cpp)
target_link_libraries(scale PRIVATE shoal Threads::Threads)
