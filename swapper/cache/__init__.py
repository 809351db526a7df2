"""Keeping each conversation's KV cache, in a slot or in a snapshot."""
