"""The parts of bench/kernel_checks.py."""
