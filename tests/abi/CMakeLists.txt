# Each public header must compile alone, as strict C99 and as C++. -Wpadded keeps padding out of
# the structs, where an older caller's garbage could be taken for a newer field.
set(c_api ${PROJECT_SOURCE_DIR}/include/c_api)
set(strict -pedantic-errors -Wall -Wextra -Wpadded -Werror -fsyntax-only)

file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${c_api} ${c_api}/*.h)
foreach(header IN LISTS headers)
  add_test(NAME abi.c99.${header}
           COMMAND ${CMAKE_C_COMPILER} -x c -std=c99 ${strict} ${c_api}/${header})
  add_test(NAME abi.cxx11.${header}
           COMMAND ${CMAKE_CXX_COMPILER} -x c++ -std=c++11 ${strict} ${c_api}/${header})
endforeach()
