file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
get_target_property(hub_sources hub SOURCES)
list(REMOVE_ITEM cli_sources ${hub_sources})
add_library(cli OBJECT ${cli_sources})
target_link_libraries(cli PUBLIC server hub flags PkgConfig::EDIT PkgConfig::JANSSON PkgConfig::PCRE2 PkgConfig::UTF8PROC)

# add_client(NAME BACKEND): a client starts the expertd that lies beside it, so that is built too.
function(add_client name gpu_backend)
    add_executable(${name})
    target_link_libraries(${name} PRIVATE cli engine ${gpu_backend})
    add_dependencies(${name} expertd)
endfunction()

add_client(expert backend_cuda)
install_program(expert)
if(EXPERTD_TESTS)
    add_client(expert-emulated backend_emulated)
endif()
