"""Commands and rendering. Decides nothing, and imports the heavy parts only when a command needs them."""
