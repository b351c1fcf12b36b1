"""Ready-made training jobs, each a package on the public API alone."""

COMMANDS = {
    "classify": ("treadle.recipes.classify:train", "Train an image classifier"),
    "predict": ("treadle.recipes.classify:predict", "Classify image files with a trained run"),
    "sequence train": ("treadle.recipes.sequence:train", "Train a recurrent model on text or audio"),
    "sequence sample": ("treadle.recipes.sequence:sample", "Draw text or audio from a trained run"),
    "cells search": ("treadle.recipes.cells:search", "Search for a cell with DARTS"),
    "cells train": ("treadle.recipes.cells:train", "Train a network built from a cell"),
    "cells show": ("treadle.recipes.cells:show", "Count a cell network's parameters, or draw its cells"),
    "widths train": ("treadle.recipes.widths:train", "Train a slimmable ResNet at several widths, or at one"),
    "widths search": ("treadle.recipes.widths:search", "Search for each layer's width within a budget"),
    "widths shrink": ("treadle.recipes.widths.shrinking:train", "Narrow a trained classifier to a budget of MACs"),
    "widths export": ("treadle.recipes.widths:export", "Write one path as a small network of its own"),
    "widths show": ("treadle.recipes.widths:show", "Count a path's MACs and parameters"),
    "driving train": ("treadle.recipes.driving:train", "Train a driving baseline, a squeeze teacher or its mimic"),
    "driving embed": ("treadle.recipes.driving:embed", "Compute a squeeze teacher's embeddings"),
    "driving collect": ("treadle.recipes.driving.sim:collect", "Record the drives of an expert in a simulator"),
    "driving drive": ("treadle.recipes.driving.sim:drive", "Score a driver on routes in a simulator"),
    "driving all": ("treadle.recipes.driving:run_all", "Collect, train a teacher, a mimic and a baseline, and drive"),
}
"""A command's words, its function's place, and its summary. Listing them imports no recipe."""
