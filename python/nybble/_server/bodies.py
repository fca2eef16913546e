"""From a request's bytes to typed fields."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from nybble._server import limits
from nybble._server.errors import ApiError
from nybble._server.unsupported import refuse_unsupported

_Fields = TypeVar("_Fields", bound=msgspec.Struct)
_Result = TypeVar("_Result")

_LONG_BODY_BYTES = 128 << 10
_PLACE = re.compile(r"(.*) - at `(?:key` in `)?\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile("missing required field `(.*)`")


async def off_loop_if(is_slow: bool, work: Callable[[], _Result]) -> _Result:
    """Slow work would hold up every stream, and quick work costs less than the trip to a thread."""
    return await asyncio.get_running_loop().run_in_executor(None, work) if is_slow else work()


async def read_object(request: web.Request) -> dict[str, Any]:
    try:
        if (request.content_length or 0) > limits.BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(limits.BODY_BYTES, 0)
        data = await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"the body is larger than the limit of {limits.BODY_BYTES >> 20} MiB"
        raise ApiError(message, status=413) from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError("the body is incomplete or badly framed") from None
    return await off_loop_if(len(data) > _LONG_BODY_BYTES, lambda: _parse(data))


async def read_fields(request: web.Request, kind: type[_Fields]) -> _Fields:
    return to_fields(await read_object(request), kind)


def to_fields(body: dict[str, Any], kind: type[_Fields]) -> _Fields:
    """Null stands for a field's default."""
    given = {name: value for name, value in body.items() if value is not None}
    refuse_unsupported({name: given[name] for name in given if name not in kind.__struct_fields__})
    return convert(given, kind)


def convert(value: Any, kind: type[_Fields], place: str = "") -> _Fields:
    """`place` is where the value stands in the body, for the message."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        located = _PLACE.fullmatch(str(error))
        problem, path = located.groups() if located else (str(error), "")
        missing = _MISSING.search(problem)
        field = ".".join(filter(None, [place, path, missing and missing[1]]))
        raise ApiError(f"{field} is required" if missing else f"{field}: {problem}", field) from None


def _parse(data: bytes) -> dict[str, Any]:
    too_deep = f"the body is nested deeper than the limit of {limits.NESTING} levels"
    try:
        body = msgspec.json.decode(data)
    except RecursionError:
        raise ApiError(too_deep) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError("the body must be a JSON object")
    if data.count(b"[") + data.count(b"{") > limits.NESTING and _is_too_deep(body):
        raise ApiError(too_deep)
    return body


def _is_too_deep(body: dict[str, Any]) -> bool:
    level: list[Any] = [body]
    for _ in range(limits.NESTING):
        members = (value.values() if isinstance(value, dict) else value for value in level)
        level = [member for group in members for member in group if isinstance(member, (dict, list))]
    return bool(level)
