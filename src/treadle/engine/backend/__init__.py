"""The device, and the ranks."""
