# A program links `backend`, and one library that defines backend_open_cuda: `backend_cuda`, or the tests' emulator.
file(GLOB_RECURSE backend_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/check/*.c
     ${CMAKE_CURRENT_LIST_DIR}/profile/*.c)
add_library(backend STATIC ${CMAKE_CURRENT_LIST_DIR}/cpu.c ${backend_sources})
target_include_directories(backend PUBLIC ${PROJECT_SOURCE_DIR}/gpuclient)
target_link_libraries(backend PUBLIC cpu)

if(HAS_CUDA)
    file(GLOB cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/cuda/*.c)
    add_library(backend_cuda STATIC ${cuda_sources})
    target_compile_definitions(backend_cuda PRIVATE CUDA_LIBRARY_DIRECTORY="${EXPERTD_CUBLAS_FOLDER}")
    target_link_libraries(backend_cuda PRIVATE cuda_kernels ${CMAKE_DL_LIBS})
else()
    add_library(backend_cuda STATIC ${CMAKE_CURRENT_LIST_DIR}/cuda_absent.c)
endif()
target_link_libraries(backend_cuda PUBLIC backend)
