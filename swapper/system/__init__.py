"""Calls to the operating system: processes, files, sockets, memory and GPUs."""
