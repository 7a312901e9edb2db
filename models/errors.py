"""The one exception that the command line prints without a traceback."""


class ModelsError(Exception):
    """A fault in what the user gave (a file, a setting, a run folder), named in the message."""
