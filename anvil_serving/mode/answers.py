"""How someone else's container answers, so that we can tell when it is back."""

from anvil_serving.engines.call import request
from anvil_serving.engines.openai import ModelList
from anvil_serving.mode.state import Answer
from anvil_serving.probes.accept import accept
from anvil_serving.probes.endpoint import Endpoint

_LISTING_DEADLINE = 3.0
_COMPLETION_DEADLINE = 60.0


def answer_on(port: int, *, complete: bool) -> Answer | None:
    """None where nothing answers. Docker's proxy accepts a connection for a server that is not there, and resets it."""
    url = f"http://127.0.0.1:{port}"
    reply = request(f"{url}/v1/models", None, _LISTING_DEADLINE)
    if reply.status is None and reply.fault == "connection":
        return None
    listing = reply.parsed(ModelList) if reply.ok else None
    models = tuple(sorted(model.id for model in listing.data)) if listing else ()
    completes = bool(complete and models and accept(Endpoint(url, models[0]), "chat", _COMPLETION_DEADLINE).ok)
    return Answer(port=port, status=reply.status, models=models, completes=completes)


def describe(answer: Answer) -> str:
    if answer.models:
        return f"port {answer.port} lists {', '.join(answer.models)}"
    return f"port {answer.port} " + (f"answers HTTP {answer.status}" if answer.status else "accepts connections")
