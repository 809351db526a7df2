"""Pure decisions about models: queues, turns, eviction and what may run together."""
