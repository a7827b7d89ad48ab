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

# add_preloaded_library(NAME): support/NAME.c as bin/NAME.so. Programs that have no sanitizer load it too.
function(add_preloaded_library name)
    add_library(${name} MODULE support/${name}.c)
    set_target_properties(${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
                          LINK_OPTIONS "")
    target_compile_options(${name} PRIVATE -fno-sanitize=all)
endfunction()

add_preloaded_library(nap_in_waits)
add_dependencies(expertd nap_in_waits)

add_unit_test(plan plan)
add_unit_test(gguf catalog)
add_unit_test(not_finite cpu)
add_unit_test(cpu_kernels cpu)
add_unit_test(expert_rules ref)
include(ops/ops.cmake)
include(text.cmake)
add_executable(request_driver unit/request_driver.c)
target_link_libraries(request_driver PRIVATE server reply_fixture backend_cuda -Wl,--undefined=backend_open_cuda)
include(emulator/emulator.cmake)
add_executable(runs_driver unit/runs_driver.c)
target_link_libraries(runs_driver PRIVATE engine backend_emulated)
add_dependencies(runs_driver expertd)
include(unloading.cmake)
include(transport.cmake)
include(daemon.cmake)
include(experts.cmake)
include(fuzz/fuzz.cmake)
include(hub.cmake)
