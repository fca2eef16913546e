"""Adds `--moe-runner-backend nybble` to SGLang."""

from typing import Any

from nybble_plugins import NAME


def register() -> None:
    from sglang.srt.arg_groups.choices import add_moe_runner_backend_choices
    from sglang.srt.plugins.hook_registry import plugin_hook

    add_moe_runner_backend_choices([NAME])
    # Each process publishes its arguments as it starts. A hook on a layer would import the layers everywhere.
    plugin_hook("sglang.srt.runtime_context.publish")(_install_if_asked)


def _install_if_asked(context: object, server_args: Any, **placement: object) -> None:
    if server_args.moe_runner_backend != NAME:  # as the user gave it
        return
    from nybble._plugins.engines import SGLANG

    SGLANG.require_supported_version()  # before the imports that another version may break
    from nybble._plugins.sglang.hooks import install
    from nybble._plugins.sglang.settings import check_settings

    check_settings(server_args)
    install()
