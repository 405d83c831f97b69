"""Moving running requests between replicas: the messages, the protocol, and copying KV blocks."""
