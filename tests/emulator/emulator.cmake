# backend_emulated takes the place of backend_cuda: the same sources, on the headers and runtime in this folder.
file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu)
file(GLOB host_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.c
     ${PROJECT_SOURCE_DIR}/gpuclient/backend/cuda/*.c)
file(GLOB emulator_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
set(emulator_includes ${CMAKE_CURRENT_LIST_DIR}/include ${PROJECT_SOURCE_DIR}/tests)

set(emulator_flags -mavx2 -mfma -mf16c -fno-strict-aliasing -fno-exceptions -fcf-protection=none -Wno-unknown-pragmas)
list(APPEND emulator_flags -std=gnu++17) # CMake omits it where it is the default, and clang-tidy has another
# Fibers leave their stacks without unwinding, so the stacks take no red zones.
if(EXPERTD_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND emulator_flags --param=asan-stack=0)
elseif(EXPERTD_SANITIZE MATCHES address)
    list(APPEND emulator_flags "SHELL:-mllvm -asan-stack=0")
elseif(EXPERTD_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU) # nor can calls be tracked
    list(APPEND emulator_flags --param=tsan-instrument-func-entry-exit=0)
endif()

# The PTX mode makes its own checks, so it goes at full speed under a sanitizer too.
file(GLOB ptx_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/ptx/*.cpp)
add_library(ptx_interpreter OBJECT ${ptx_sources})
target_include_directories(ptx_interpreter PUBLIC ${emulator_includes})
target_compile_features(ptx_interpreter PUBLIC cxx_std_20)
target_compile_options(ptx_interpreter PRIVATE -mavx2 -mfma -mf16c -mbmi -fno-trapping-math -fno-strict-aliasing
                       -fno-sanitize=all -ftree-vectorize)
target_link_libraries(ptx_interpreter PRIVATE base)
if(NOT HAS_CUDA AND NOT EXISTS ${PROJECT_BINARY_DIR}/ptx) # Then it has only its unit test's few instructions to run.
    target_compile_options(ptx_interpreter PRIVATE -O0 -g0)
endif()

add_library(backend_emulated STATIC ${kernel_sources} ${host_sources} ${emulator_sources}
            $<TARGET_OBJECTS:ptx_interpreter>)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
target_include_directories(backend_emulated BEFORE PRIVATE ${emulator_includes})
target_compile_definitions(backend_emulated PRIVATE dlopen=emulator_dlopen dlsym=emulator_dlsym CUDA_LIBRARY_DIRECTORY="")
target_compile_options(backend_emulated PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${emulator_flags}>")
target_link_libraries(backend_emulated PUBLIC backend)

# Reading these headers takes half of the time that most files compile in. A compiler cache would skip such a target.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(headers algorithm functional immintrin.h map math.h string vector)
    list(TRANSFORM headers REPLACE "(.+)" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")
    target_precompile_headers(backend_emulated PRIVATE ${headers})
    target_precompile_headers(ptx_interpreter PRIVATE ${headers})
endif()

add_unit_test(self_check backend_emulated)
add_unit_test(emulator backend_emulated PkgConfig::JANSSON)
target_sources(test_emulator PRIVATE emulator/card/open.c)

add_executable(test_emulator_guards unit/emulator_guards.cpp)
target_include_directories(test_emulator_guards BEFORE PRIVATE ${emulator_includes})
target_compile_options(test_emulator_guards PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${emulator_flags}>")
target_link_libraries(test_emulator_guards PRIVATE check backend_emulated)
add_test(NAME emulator_guards COMMAND test_emulator_guards)

add_executable(test_emulator_ptx unit/emulator_ptx.cpp)
target_include_directories(test_emulator_ptx BEFORE PRIVATE ${emulator_includes})
target_compile_features(test_emulator_ptx PRIVATE cxx_std_20)
target_link_libraries(test_emulator_ptx PRIVATE check backend_emulated)
add_test(NAME emulator_ptx COMMAND test_emulator_ptx)

file(GLOB card_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/card/*.c)
add_ops_test(ops_emulated "${card_sources}" backend_emulated)
add_ops_test(ops_cuda "${card_sources}" backend_cuda)
set_tests_properties(ops_cuda PROPERTIES LABELS gpu)

if(HAS_CUDA)
    add_custom_target(ptx ALL)
    foreach(generation IN LISTS PTX_GENERATIONS)
        add_dependencies(ptx ptx_${generation})
        add_test(NAME ops_ptx_${generation} COMMAND test_ops_emulated)
        set_tests_properties(ops_ptx_${generation} PROPERTIES ENVIRONMENT EMULATOR_PTX=${PROJECT_BINARY_DIR}/ptx/${generation})
    endforeach()
endif()
