# Each program is a component of its own name. The daemon's holds the manual, since the client's package needs it.
include(GNUInstallDirs)

# install_program(NAME): with its unit, and the man page and completions that it prints.
function(install_program name)
    # Such a build is never installed, and may not start without setarch.
    if(EXPERTD_SANITIZE)
        return()
    endif()
    set(made ${CMAKE_CURRENT_BINARY_DIR}/generated/${name})
    file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/generated)
    foreach(kind man bash zsh fish)
        list(APPEND steps COMMAND ${name} --generate ${kind} > ${made}.${kind})
    endforeach()
    add_custom_command(TARGET ${name} POST_BUILD ${steps} COMMAND gzip -9nf ${made}.man VERBATIM)

    set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME ${name})
    set(share ${CMAKE_INSTALL_DATADIR})
    install(TARGETS ${name} COMPONENT ${name})
    install(FILES ${made}.man.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man1 RENAME ${name}.1.gz)
    install(FILES ${made}.bash DESTINATION ${share}/bash-completion/completions RENAME ${name})
    # Debian's zsh has a folder of its own under /usr, and the prefix is known only when installing.
    install(CODE [[
        set(zsh_folder site-functions)
        if(CMAKE_INSTALL_PREFIX MATCHES "/usr$" AND EXISTS /etc/debian_version)
            set(zsh_folder vendor-completions)
        endif()]])
    install(FILES ${made}.zsh DESTINATION "${share}/zsh/\${zsh_folder}" RENAME _${name})
    install(FILES ${made}.fish DESTINATION ${share}/fish/vendor_completions.d)
    install(FILES ${PROJECT_SOURCE_DIR}/deploy/systemd/${name}.service DESTINATION lib/systemd/system)
endfunction()

install(FILES README.md CHANGELOG.md LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} COMPONENT expertd)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR} COMPONENT expertd)
install(FILES bench/README.md DESTINATION ${CMAKE_INSTALL_DOCDIR}/bench COMPONENT expertd)
install(FILES deploy/systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME expertd.conf COMPONENT expertd)
