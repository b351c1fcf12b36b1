"""What single features cost: compiling, ranks, checkpoints, start-up and monitors."""
