"""The data sets that are built in. Listing them loads no torch."""

NAMES = ("digits", "fashion-mnist", "mnist", "cifar10", "cifar100")
