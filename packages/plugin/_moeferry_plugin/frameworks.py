"""The entry point. It stands in for moeferry.pth where Python did not run that, as for `pip --target`."""

import sys

from _moeferry_plugin import install, is_chosen, refuse_another_deep_ep
from _moeferry_plugin.sglang_sleep import register_hooks


def choose() -> None:
    """For SGLang a general plug-in: in time under `sglang serve`, but in a scheduler it can only check.

    For vLLM a platform plug-in that names no platform. vLLM loads those just before it looks for deep_ep, and
    the general ones only afterwards. Besides, with VLLM_USE_RUST_FRONTEND=auto the mere presence of a general
    plug-in changes which front end it takes.
    """
    if not is_chosen():
        return
    refuse_another_deep_ep()
    install()
    register_hooks()
    if "ray.actor" in sys.modules:  # Ray may have been imported before the choice was made.
        from _moeferry_plugin.ray_actors import pass_the_choice_on

        pass_the_choice_on(sys.modules["ray.actor"])
