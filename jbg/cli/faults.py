"""The errors that the command reports in one line, rather than as a crash."""

KINDS = (ValueError, OSError, ImportError, MemoryError)


def line_of(error: object) -> str:
    return "jbg: " + " ".join((str(error) or type(error).__name__).split())
