"""How models are executed: devices, hosts, compilation, and faster forms of their layers."""
