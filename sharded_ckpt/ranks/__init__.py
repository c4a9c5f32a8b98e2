"""How the ranks agree, through the c10d store, and move bytes, over gloo links of our own."""
