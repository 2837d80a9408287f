# Installs the shared libraries that `program` needs, except those that every Linux has.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
list(FILTER libraries EXCLUDE REGEX "/libshoal\\.so$")

foreach(library IN LISTS libraries)
  get_filename_component(soname ${library} NAME)
  file(REAL_PATH ${library} file)
  file(INSTALL ${file} DESTINATION ${CMAKE_INSTALL_PREFIX}/lib RENAME ${soname})

  # Installs the library's licence too, if dpkg knows it.
  get_filename_component(name ${file} NAME)
  execute_process(COMMAND dpkg-query --search "*/${name}" OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:]+" package "${owner}")
  if(package AND EXISTS /usr/share/doc/${package}/copyright)
    file(REAL_PATH /usr/share/doc/${package}/copyright licence)
    file(INSTALL ${licence} DESTINATION ${CMAKE_INSTALL_PREFIX}/share/doc/shoal
         RENAME ${soname}.copyright)
  endif()
endforeach()
