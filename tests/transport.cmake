add_library(link_pair STATIC unit/link_pair.c)
target_link_libraries(link_pair PUBLIC check transport)
add_unit_test(transport_shm link_pair)
add_unit_test(transport_tcp link_pair)
add_unit_test(transport_handshake link_pair)
add_unit_test(transport_suspension link_pair)
add_unit_test(transport_key transport)
target_compile_definitions(test_transport_key PRIVATE KEY_PATH="${CMAKE_CURRENT_SOURCE_DIR}/fixtures/key-1/key.txt")

# Two programs for every transport, shm: first. Over rdma:// they skip here, and rdma/test_rdma.py runs them in a guest.
add_unit_test(transport link_pair)
add_unit_test(transport_daemon daemon_rig link_pair)
set_tests_properties(transport transport_tcp PROPERTIES LABELS threaded TIMEOUT 300)

function(add_test_over program name)
    add_test(NAME ${program}_over_${name} COMMAND test_${program})
    set_tests_properties(${program}_over_${name} PROPERTIES ENVIRONMENT "${ARGN}" LABELS threaded TIMEOUT 300
                         SKIP_REGULAR_EXPRESSION "names no RDMA device")
endfunction()

add_test_over(transport tcp TEST_PLACE=tcp://127.0.0.1)
add_test_over(transport curve TEST_PLACE=tcp://127.0.0.1 TEST_KEY=1)
add_test_over(transport_daemon curve TEST_PLACE=tcp://127.0.0.1)
if(TARGET PkgConfig::VERBS)
    add_test_over(transport rdma TEST_PLACE=rdma:// TEST_KEY=1)
    add_test_over(transport_daemon rdma TEST_PLACE=rdma://)
    add_unit_test(transport_rdma link_pair)
    set_tests_properties(transport_rdma PROPERTIES SKIP_REGULAR_EXPRESSION "names no RDMA device")
endif()
