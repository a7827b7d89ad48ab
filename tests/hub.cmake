add_preloaded_library(skip_pauses)
add_fuzz_target(rate_limit hub)
