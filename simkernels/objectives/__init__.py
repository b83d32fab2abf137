"""Scalars that take their gradient in the forward pass. Every loss and scalar measure is one."""
