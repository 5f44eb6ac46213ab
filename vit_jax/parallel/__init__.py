"""How work is spread: over devices, hosts and micro-batches."""
