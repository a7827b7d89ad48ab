add_executable(unloading_driver unit/unloading_driver.c)
set_target_properties(unloading_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin) # beside expertd
target_include_directories(unloading_driver BEFORE PRIVATE ${emulator_includes})
target_link_libraries(unloading_driver PRIVATE scheduler backend_emulated -Wl,--undefined=backend_open_cuda)
add_dependencies(unloading_driver expertd)
