"""The recipes' speed and accuracy, and their plain references."""
