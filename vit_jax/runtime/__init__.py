"""How the computation is run: devices, hosts, sharding, start-up, and the kernels."""
