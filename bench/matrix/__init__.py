"""The speed matrix: Treadle beside hand loops and other trainers."""
