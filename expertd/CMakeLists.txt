add_module(disk gguf PkgConfig::URING)
add_module(tier catalog)
add_module(store disk tier PkgConfig::NUMA)
add_module(compute store cpu wire)
add_module(service compute transport)

add_executable(expertd main.c options.c serve.c)
target_link_libraries(expertd PRIVATE service flags)
install_program(expertd)
