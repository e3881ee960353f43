"""`gpu probe`: testing the GPUs themselves, with the stack that will serve on them."""
