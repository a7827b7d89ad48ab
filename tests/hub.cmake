add_library(skip_pauses MODULE support/skip_pauses.c)
set_target_properties(skip_pauses PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_fuzz_target(rate_limit hub)
