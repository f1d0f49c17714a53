"""MuJoCo on the CPU, batched on threads."""
