"""Writing recipes: import, pin, patch and bake."""
