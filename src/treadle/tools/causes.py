"""Short forms of the long errors that tracing and converting raise."""


def root_cause(error: BaseException) -> str:
    """The start of the innermost cause. The whole stays in the traceback."""
    return root_cause(error.__cause__) if error.__cause__ else " ".join(str(error).strip().splitlines()[:2])
