class CopyRequiredError(BufferError, ValueError):
    """`copy=False` was given, but a copy is needed. The array API names both bases for this."""

    __module__ = "peer_dlpack"


class TruncatedMessageError(ConnectionError, ValueError):
    """The socket closed within a message, which makes it both a lost peer and a bad message."""
