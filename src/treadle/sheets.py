"""Users' text in CSV files."""

FORMULA_STARTS = tuple("=+-@＝＋－＠")


def inert(text: str) -> str:
    """With a leading ' where a spreadsheet would take it for a formula."""
    return f"'{text}" if text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(FORMULA_STARTS) else text
