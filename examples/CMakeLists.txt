foreach(example all_reduce groups layouts shrink)
  add_executable(example_${example} ${example}.cpp)
  target_link_libraries(example_${example} PRIVATE shoal::shoal)
endforeach()
