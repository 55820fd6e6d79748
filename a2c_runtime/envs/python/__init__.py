"""The backends that run an env's own Python: in this process, or in others."""
