"""Long checks of correctness: kills, lost hosts, large data and random programs."""
