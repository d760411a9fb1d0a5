"""The one error that means "the input is at fault"."""


class InputError(Exception):
    """Bad input. The message names the cause and the way out; the command line exits with status 2."""
