# add_module(FOLDER DEPENDENCY...): the C files under FOLDER, as a library with the last part of its name. A module
# within another is added first, and keeps its files to itself.
function(add_module folder)
    cmake_path(GET folder FILENAME name)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.c)
    get_property(taken DIRECTORY PROPERTY module_sources)
    list(REMOVE_ITEM sources ${taken})
    set_property(DIRECTORY APPEND PROPERTY module_sources ${sources})

    add_library(${name} STATIC ${sources})
    target_include_directories(${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
    target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()
