pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET GLOBAL cmocka)

add_library(check STATIC support/check.c support/gguf_writer.c)
target_include_directories(check PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(check PRIVATE SHARED_DIRECTORY="${PROJECT_SOURCE_DIR}/../shared")
target_link_libraries(check PUBLIC gguf PkgConfig::CMOCKA)

# add_unit_test(NAME LIBRARY...): unit/NAME.c as the program test_NAME.
function(add_unit_test name)
    add_executable(test_${name} ${PROJECT_SOURCE_DIR}/tests/unit/${name}.c)
    target_link_libraries(test_${name} PRIVATE check ${ARGN})
    add_test(NAME ${name} COMMAND test_${name})
endfunction()

add_unit_test(gguf catalog)
add_unit_test(not_finite cpu)
include(ops/ops.cmake)
include(text.cmake)
add_executable(request_driver unit/request_driver.c)
target_link_libraries(request_driver PRIVATE server reply_fixture backend_cuda -Wl,--undefined=backend_open_cuda)
include(emulator/emulator.cmake)
include(transport.cmake)
include(daemon.cmake)
include(fuzz/fuzz.cmake)
