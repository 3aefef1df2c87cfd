# find_package(gpuring) gives gpuring::gpuring (shared), gpuring::static, and gpuring::command.
# Paths are relative to this file, so that an installed prefix can be moved.
if(TARGET gpuring::gpuring)
  return()
endif()
get_filename_component(_gpuring_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_gpuring_prefix "${_gpuring_prefix}/../../.." ABSOLUTE)

add_library(gpuring::gpuring SHARED IMPORTED)
set_target_properties(gpuring::gpuring PROPERTIES
  IMPORTED_LOCATION "${_gpuring_prefix}/lib/libgpuring.so"
  INTERFACE_INCLUDE_DIRECTORIES "${_gpuring_prefix}/include")

add_library(gpuring::static STATIC IMPORTED)
set_target_properties(gpuring::static PROPERTIES
  IMPORTED_LOCATION "${_gpuring_prefix}/lib/libgpuring.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_gpuring_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;${CMAKE_DL_LIBS}")

if(EXISTS "${_gpuring_prefix}/bin/gpuring")
  add_executable(gpuring::command IMPORTED)
  set_target_properties(gpuring::command PROPERTIES IMPORTED_LOCATION "${_gpuring_prefix}/bin/gpuring")
endif()
unset(_gpuring_prefix)
