"""Which samples a rank takes in an epoch, in what order, and how far it has come. No I/O."""
