# Headers only, so that the PyTorch adapter can be compiled with them on the user's machine.
shoal_layer_root(root)
add_library(shoal_support INTERFACE)
target_include_directories(shoal_support INTERFACE ${root} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(shoal_support INTERFACE Threads::Threads)
