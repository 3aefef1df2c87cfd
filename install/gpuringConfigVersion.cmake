# The version is the C ABI's, from the header, as for pkg-config. Within a major one, things are only added.
get_filename_component(here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
file(STRINGS "${here}/../../../include/gpuring.h" defines REGEX "^#define GPURING_ABI_(MAJOR|MINOR) ")
string(REGEX MATCH "MAJOR ([0-9]+).*MINOR ([0-9]+)" defines "${defines}")
set(PACKAGE_VERSION "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")

if(PACKAGE_FIND_VERSION_MAJOR EQUAL CMAKE_MATCH_1 AND NOT PACKAGE_FIND_VERSION VERSION_GREATER PACKAGE_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
  if(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)
    set(PACKAGE_VERSION_EXACT TRUE)
  endif()
endif()
