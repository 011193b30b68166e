"""The errors of driver calls and of loading a library."""


class DriverError(Exception):
    """A call returned an error, or its symbol is missing."""

    def __init__(self, call: str, code: int, name: str, arguments: str = "") -> None:
        super().__init__(f"{call}({arguments}) failed with {name}" + (f" ({code})" if code else ""))
        self.call = call
        self.code = code
        self.name = name


class LibraryError(Exception):
    """A library could not be loaded. The text says what to install or set."""

    def __init__(self, text: str, *, absent: bool = False) -> None:
        """Takes whether there is no such file, as opposed to one that doesn't load."""
        super().__init__(text)
        self.absent = absent
