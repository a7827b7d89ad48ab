"""A disk that never answers."""

import ctypes
import os
import struct

import pytest

libc = ctypes.CDLL(None, use_errno=True)


def stall_the_disk() -> None:
    """For this process and its children, a read through io_uring never returns, as from a file server that has gone.

    The filter hands the call to a listener, which stays open and never answers.
    """
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    io_uring_enter, ask_listener, allow = 426, 0x7FC00000, 0x7FFF0000
    no_new_privileges, seccomp, set_filter, new_listener = 38, 317, 1, 8
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, io_uring_enter),
        (give, 0, 0, ask_listener),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    os.set_inheritable(libc.syscall(*map(ctypes.c_long, (seccomp, set_filter, new_listener)), program), True)


def stalled_options() -> dict:
    """Options for Programs.start."""
    io_uring_setup, parameters = 425, ctypes.create_string_buffer(120)
    if (ring := libc.syscall(ctypes.c_long(io_uring_setup), ctypes.c_long(1), parameters)) < 0:
        pytest.skip("this machine allows no io_uring")
    os.close(ring)
    return {"preexec_fn": stall_the_disk, "close_fds": False}
