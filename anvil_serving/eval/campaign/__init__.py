"""A series of arms, entered, qualified and measured under one approval."""
