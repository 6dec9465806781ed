"""The service's exceptions, and the HTTP status and error code of each."""

from netlathe.errors import InputError, NetlatheError


class BadField(InputError):
    """Bad input that belongs to one field of a request."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(f"{field}: {message}")
        self.field, self.message = field, message


class Unauthorized(InputError):
    """The key is missing, unknown or revoked."""


class Forbidden(InputError):
    """The caller lacks permission: the route needs an admin key, or the request is cross-origin."""


class NotFound(InputError):
    """The resource does not exist, or belongs to another owner. The two are indistinguishable."""


class Conflict(InputError):
    """The resource's current state does not allow the operation."""


class TooLarge(InputError):
    """A request exceeds a configured size limit."""


class QueueFull(InputError):
    """The owner has reached NETLATHE_MAX_QUEUED_JOBS."""


class Unavailable(NetlatheError):
    """A server is temporarily unreachable."""


class DiskFull(NetlatheError):
    """The disk has no free space for a file."""


class LeaseLost(NetlatheError):
    """The step was cancelled or reassigned. This attempt must not write anything more."""


# The API maps an exception to its status and code, and the client maps them back.
HTTP_STATUS_BY_ERROR: dict[type[NetlatheError], tuple[int, str]] = {
    Unauthorized: (401, "unauthorized"),
    Forbidden: (403, "forbidden"),
    NotFound: (404, "not_found"),
    Conflict: (409, "conflict"),
    TooLarge: (413, "too_large"),
    InputError: (422, "bad_input"),
    QueueFull: (429, "queue_full"),
    NetlatheError: (500, "internal"),
    Unavailable: (503, "unavailable"),
    DiskFull: (507, "disk_full"),
}
