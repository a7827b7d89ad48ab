if(NOT HAS_CUDA)
    return()
endif()

# A compiler that fused a multiply and an add by itself would make a hit differ from a miss.
set(device_flags -fmad=false -Wno-deprecated-gpu-targets -Xptxas=-warn-spills)
if(EXPERTD_WERROR)
    list(APPEND device_flags -Werror=all-warnings)
endif()

function(add_cuda_library name)
    add_library(${name} ${ARGN})
    target_link_libraries(${name} PUBLIC ops CUDA::cudart_static)
    target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${device_flags}>")
endfunction()

file(GLOB kernel_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu)
file(GLOB host_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
add_cuda_library(cuda_kernels STATIC ${kernel_sources} ${host_sources})

# For the emulator: the target ptx_N writes the kernels' PTX for compute_N into the build's folder ptx/N.
# These four reach every __CUDA_ARCH__ branch.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
string(REGEX MATCHALL "compute_(61|75|86|120)\n" known "${known}")
string(REGEX MATCHALL "[0-9]+" generations "${known}")
set(PTX_GENERATIONS ${generations} CACHE INTERNAL "")
foreach(generation IN LISTS generations)
    set(objects ptx_objects_${generation})
    set(folder ${PROJECT_BINARY_DIR}/ptx/${generation})
    add_cuda_library(${objects} OBJECT EXCLUDE_FROM_ALL ${kernel_sources})
    set_target_properties(${objects} PROPERTIES CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES ${generation}-virtual)
    set(maker ${objects})
    set(files $<TARGET_OBJECTS:${objects}>)
    # On its way to one card's code, nvcc makes that generation's PTX. A compiler cache would not keep those files.
    if(EXPERTD_TESTS AND CMAKE_CUDA_ARCHITECTURES STREQUAL "${generation}-real" AND NOT CMAKE_CUDA_COMPILER_LAUNCHER)
        set(kept ${CMAKE_CURRENT_BINARY_DIR}/kept)
        file(MAKE_DIRECTORY ${kept})
        target_compile_options(cuda_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--keep;--keep-dir=${kept}>")
        set(maker cuda_kernels)
        list(TRANSFORM kernel_sources REPLACE "^.*/([^/]*)\\.cu$" "${kept}/\\1.ptx" OUTPUT_VARIABLE files)
    endif()
    add_custom_target(ptx_${generation}
        COMMAND ${CMAKE_COMMAND} -E rm -rf ${folder}
        COMMAND ${CMAKE_COMMAND} -E make_directory ${folder}
        COMMAND ${CMAKE_COMMAND} -E copy ${files} ${folder}
        COMMENT "Collecting the PTX for compute_${generation}" COMMAND_EXPAND_LISTS VERBATIM)
    add_dependencies(ptx_${generation} ${maker})
endforeach()
