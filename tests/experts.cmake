add_unit_test(costs policy)
add_unit_test(miss_paths experts)
add_unit_test(experts_life experts daemon_rig)
set_tests_properties(experts_life PROPERTIES LABELS threaded TIMEOUT 300)
