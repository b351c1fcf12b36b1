"""The one update: forward, gradients, accumulation, all-reduce, finite check, clip and optimizer step."""
