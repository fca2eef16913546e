"""The routes that describe the server and its model."""

import asyncio
from typing import Any

from aiohttp import web

import nybble
from nybble._server.exchange import Exchange
from nybble._server.metrics import CONTENT_TYPE
from nybble._server.replies import json_reply
from nybble._server.service import Service


async def health(service: Service, exchange: Exchange) -> web.Response:
    service.dispatcher.check_engine()
    return json_reply({"status": "ok"})


async def version(service: Service, exchange: Exchange) -> web.Response:
    return json_reply({"version": nybble.__version__})


async def metrics(service: Service, exchange: Exchange) -> web.Response:
    return web.Response(body=service.metrics.render(), headers={"Content-Type": CONTENT_TYPE})


async def plan(service: Service, exchange: Exchange) -> web.Response:
    return json_reply(service.engine.plan())


async def models(service: Service, exchange: Exchange) -> web.Response:
    return json_reply(
        {"object": "list", "data": [_model_card(service, name) for name in service.model.names]}
    )


async def model(service: Service, exchange: Exchange) -> web.Response:
    name = exchange.request.match_info["name"]
    service.check_name(name, may_be_missing=False)
    return json_reply(_model_card(service, name))


async def model_info(service: Service, exchange: Exchange) -> web.Response:
    paths = {"model_path": service.model.location, "tokenizer_path": service.model.tokenizer_location}
    return json_reply({**paths, "is_generation": True})


async def server_info(service: Service, exchange: Exchange) -> web.Response:
    """Without `model_path`, for which sglang-router would download a tokenizer that it does not need."""
    return json_reply(
        {
            "served_model_name": service.name,
            "version": nybble.__version__,
            "context_length": service.max_model_len,
            "dp_size": 1,
        }
    )


async def load(service: Service, exchange: Exchange) -> web.Response:
    """In SGLang's form, an entry for each replica behind this port.

    vllm-router asks the same route for another form. It ignores this one, and counts requests itself.
    """
    service.dispatcher.check_engine()  # A failed engine is empty, and must not pass for an idle one.
    sequences, tokens = service.dispatcher.load()
    waiting = min(service.engine.statistics()["waiting"], sequences)  # The engine's count is a step old.
    entry = {"dp_rank": 0, "num_reqs": sequences, "num_waiting_reqs": waiting, "num_tokens": tokens}
    return json_reply([entry])


async def reset_prefix_cache(service: Service, exchange: Exchange) -> web.Response:
    await asyncio.to_thread(service.engine.reset_prefix_cache)  # It waits for a step to end.
    return json_reply({"success": True})


def _model_card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "nybble",
        "root": service.model.location,  # vLLM's benchmark loads its tokenizer from here.
        "max_model_len": service.max_model_len,
    }
