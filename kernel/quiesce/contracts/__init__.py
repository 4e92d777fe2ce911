"""Types and protocols that plugins share. They hold no behaviour, and the kernel does not import them."""
