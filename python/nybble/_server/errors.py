"""Errors, in OpenAI's form."""

import traceback
from typing import Any

from nybble._terminal import note

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
# Messages may quote the request, which can be long.
_MAX_MESSAGE_CHARACTERS = 2000


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message[:_MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode()
        self.param = param
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def unsupported(field: str, hint: str = "") -> ApiError:
    return ApiError(f"{field} is not supported{hint and ': '}{hint}", field, code="unsupported_parameter")


def internal_error() -> ApiError:
    """For the exception being handled, which is a bug. Only the operator sees its details."""
    note(traceback.format_exc())
    return ApiError("the server met an internal error; its log has the details", status=500)
