"""Our search beside six other methods, on the same simulated clusters."""
