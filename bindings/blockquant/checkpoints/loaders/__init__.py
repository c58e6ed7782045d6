"""What the programs that load a checkpoint make of it."""
