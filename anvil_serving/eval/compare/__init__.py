"""What differs between arms, how sure that is, and which trade-offs remain."""
