"""Which function answers which request."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from aiohttp import web
from aiohttp.typedefs import Handler

from nybble._server.access import Access
from nybble._server.apis import chat, completions, generate, rendering, status, tokenizing
from nybble._server.apis.messages.request import count_tokens, create_message
from nybble._server.apis.responses.request import create_response
from nybble._server.budget import Claim
from nybble._server.exchange import Exchange
from nybble._server.service import Service

_Route: TypeAlias = Callable[[Service, Exchange], Awaitable[web.StreamResponse]]

GENERATING: dict[str, _Route] = {
    "/v1/completions": completions.complete,
    "/v1/chat/completions": chat.chat,
    "/v1/responses": create_response,
    "/v1/messages": create_message,
    "/generate": generate.generate,
}
_OTHER_POSTS: dict[str, _Route] = {
    "/v1/messages/count_tokens": count_tokens,
    "/v1/completions/render": rendering.render_completion,
    "/v1/chat/completions/render": rendering.render_chat,
    "/v1/responses/render": rendering.render_response,
    "/tokenize": tokenizing.tokenize,
    "/detokenize": tokenizing.detokenize,
    "/reset_prefix_cache": status.reset_prefix_cache,
    "/flush_cache": status.reset_prefix_cache,
    "/ping": status.health,
}
_GETS: dict[str, _Route] = {
    "/health": status.health,
    "/health_generate": status.health,
    "/ping": status.health,
    "/version": status.version,
    "/metrics": status.metrics,
    "/plan": status.plan,
    "/v1/models": status.models,
    "/v1/models/{name:.+}": status.model,
    "/model_info": status.model_info,
    "/get_model_info": status.model_info,
    "/server_info": status.server_info,
    "/get_server_info": status.server_info,
    "/get_load": status.load,
    "/tokenizer_info": tokenizing.tokenizer_info,
}


def routes(service: Service, access: Access) -> list[web.RouteDef]:
    def bind(route: _Route, *, generates: bool = False) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if generates:
                service.dispatcher.check_room()  # Before any work is spent on the body.
            with Claim(service.memory) as memory:
                return await route(service, Exchange(request, access.client(request), memory))

        return handle

    return [
        *(web.post(path, bind(route, generates=True)) for path, route in GENERATING.items()),
        *(web.post(path, bind(route)) for path, route in _OTHER_POSTS.items()),
        *(web.get(path, bind(route)) for path, route in _GETS.items()),
    ]
