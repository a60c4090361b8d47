"""Devices, memory, the kernel caches and launching. Nothing here knows one primitive from another."""
