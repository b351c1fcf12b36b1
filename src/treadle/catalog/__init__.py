"""Finding the runs and jobs under a folder, and comparing them. Nothing here imports torch."""
