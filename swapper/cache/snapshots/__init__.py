"""Where saved slots are kept. The way in is `store.Store`, and the three objects that it gives out.

Those are a `mover.SnapshotMover`, a `slot_folder.SlotFolder` and a `misses.Misses` for each server.
"""
