"""The errors that end a command with a message and no traceback, and the exit codes."""

from lm.util.urls import redact

EXIT_USER_ERROR = 2
EXIT_PEER_LOST = 70
EXIT_STOPPED = 75


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class PeerLost(Exception):
    """Another process of the same job has died."""


class Damaged(UserError):
    """A file that lstm-lm stored is missing, or is not as it was written."""


class Unreadable(UserError):
    """A user's file cannot be reached."""


class OutOfMemory(UserError):
    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause} {advice}")
        self.cause = cause
