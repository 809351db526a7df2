"""Which request gets which slot, and what is saved and restored for it."""
