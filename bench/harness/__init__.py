"""What the tools share: running the programs, and two hosts on one machine."""
