foreach(example all_reduce groups layouts shrink)
  add_executable(example_${example} ${example}.cpp)
  target_link_libraries(example_${example} PRIVATE shoal::shoal)
endforeach()

# tests/ascend builds those for Ascend from an installed tree. This gives clang-tidy the flags.
if(TARGET opapi)
  add_library(example_all_gather_add OBJECT EXCLUDE_FROM_ALL ascend/all_gather_add.cpp)
  target_link_libraries(example_all_gather_add PRIVATE opapi)
endif()
