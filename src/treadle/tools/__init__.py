"""What comes before and after training: finding a rate, and exporting a model."""
