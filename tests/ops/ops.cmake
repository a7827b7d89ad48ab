# The cases are those of `expert check`, in gpuclient/backend/check. An object library, so that its main beats check's.
add_library(ops_tests OBJECT ${CMAKE_CURRENT_LIST_DIR}/main.c)
target_link_libraries(ops_tests PUBLIC check backend)

# add_ops_test(NAME OPENER LIBRARY...): every op's tests as the program test_NAME. OPENER implements ops/target.h.
function(add_ops_test name opener)
    add_executable(test_${name} ${opener})
    target_link_libraries(test_${name} PRIVATE ops_tests ${ARGN})
    add_test(NAME ${name} COMMAND test_${name})
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ") # the machine lacks this back end
endfunction()

foreach(level AVX2 AVX512)
    string(TOLOWER ops_${level} name)
    add_ops_test(${name} ops/cpu/native.c)
    target_compile_definitions(test_${name} PRIVATE TESTED_LEVEL=CPU_${level})
endforeach()
set_tests_properties(ops_avx2 PROPERTIES LABELS threaded)

find_path(SIMDE_DIRECTORY simde/x86/avx512.h REQUIRED)
add_ops_test(ops_avx512_simulated ops/cpu/simulated.c)
target_sources(test_ops_avx512_simulated PRIVATE ops/cpu/simde_avx512.c)
target_include_directories(test_ops_avx512_simulated SYSTEM PRIVATE ${SIMDE_DIRECTORY})
# SIMDe shifts into the sign bit, and lets signed bytes wrap.
set_source_files_properties(ops/cpu/simde_avx512.c PROPERTIES
    COMPILE_OPTIONS "${AVX2_FLAGS};${AS_WRITTEN_FLAGS};-Wno-psabi;-fno-sanitize=undefined")

add_client(expert-skewed backend_emulated)
target_sources(expert-skewed PRIVATE ops/skewed_logits.c)
target_link_options(expert-skewed PRIVATE LINKER:--wrap=engine_logits)

add_executable(format_driver unit/format_driver.c)
target_link_libraries(format_driver PRIVATE ref)
