# grid/mpi.cpp is built by peers.py, once for each MPI that it finds.
add_executable(grid_shoal grid/shoal.cpp)
target_link_libraries(grid_shoal PRIVATE shoal Threads::Threads)

add_executable(grid_yardstick grid/yardstick.cpp)
target_compile_options(grid_yardstick PRIVATE -march=native -Wno-psabi)

add_subdirectory(cuda)
