# Every path in the installed tree is relative, so that it can be moved.
include(CMakePackageConfigHelpers)

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(shoal PRIVATE LINKER:--version-script=${exports})
set_property(TARGET shoal APPEND PROPERTY LINK_DEPENDS ${exports})

set_target_properties(shoal_cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS shoal_cli RUNTIME DESTINATION bin)
install(TARGETS shoal EXPORT shoal LIBRARY DESTINATION lib)
install(DIRECTORY include/shoal DESTINATION include)
install(FILES LICENSE DESTINATION share/doc/shoal)

install(EXPORT shoal NAMESPACE shoal:: FILE shoalConfig.cmake DESTINATION lib/cmake/shoal)
write_basic_package_version_file(shoalConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shoalConfigVersion.cmake DESTINATION lib/cmake/shoal)

configure_file(cmake/shoal.pc.in shoal.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/shoal.pc DESTINATION lib/pkgconfig)

# The torch_npu stand-in, which `shoal run --npu` and set_env.sh look for in PREFIX/npu. In a wheel it
# is there as a part of the Python package. An editable install can hold no symbolic link, so there
# the file PREFIX/npu.link names the checkout's folder.
set(npu ${PROJECT_SOURCE_DIR}/python/shoal/npu)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/npu.link CONTENT "${npu}\n" @ONLY)
if(NOT SKBUILD)
  install(DIRECTORY ${npu} DESTINATION . PATTERN __pycache__ EXCLUDE)
elseif(SKBUILD_STATE STREQUAL editable)
  install(FILES ${PROJECT_BINARY_DIR}/npu.link DESTINATION .)
endif()
