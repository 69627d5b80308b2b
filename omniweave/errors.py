"""Errors that the user can fix. The command line prints them without a traceback."""


class OmniweaveError(ValueError):
    pass


class DataError(OmniweaveError):
    """A data file, a row or a media file cannot be used."""


class SetupError(OmniweaveError):
    """A model or a setting cannot give a right result."""
