"""How JAX is set up, and how layers are executed."""
