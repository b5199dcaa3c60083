"""Text that comes from a file, made fit to show."""


def printable(text: object) -> str:
    """One line, with control characters spelled out: a name in a file must not steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))
