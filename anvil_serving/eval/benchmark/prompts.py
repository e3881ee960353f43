"""The requests of a run, in pieces, for each cache state."""

import json
import secrets
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from anvil_serving import __version__
from anvil_serving.errors import InvalidInput
from anvil_serving.eval.benchmark.dataset import Conversation
from anvil_serving.eval.benchmark.filler import TAG_WORDS, filler
from anvil_serving.eval.benchmark.job import TAGS, Prompts, Template, tag_text
from anvil_serving.eval.benchmark.workload import Chosen
from anvil_serving.probes.endpoint import Endpoint

_TASKS = {
    "fixed": "Write a long story about a ship",
    "screen": "Write one sentence about a ship",
    "sustained": "Write a story of 256 words about a ship",
    "long-context": "Write a long story about a ship",
}
_SPARE_WORDS = 16_384
"""Each prompt's filler starts at its own place among these, so that prompts differ all the way through."""


@dataclass(frozen=True)
class Author:
    endpoint: Endpoint
    chosen: Chosen
    words: int = 0
    """In a synthetic prompt, its tags included."""
    ignore_eos: bool = False
    usage: bool = True

    @property
    def fewest_words(self) -> int:
        return TAG_WORDS * (2 if self.chosen.workload.shared_prefix else 1)

    def prompts(self, requests: int | None, prefix_tag: int | None = None, max_tokens: int | None = None) -> Prompts:
        """New prompts. Those that are made with one `prefix_tag` have one prefix, unless the cache state is `unique`.

        Tags come from the system's randomness and never from the seed, so that no run can replay another's prompts.
        """
        workload, dataset = self.chosen.workload, self.chosen.dataset
        prefix_tag = new_tag() if prefix_tag is None else prefix_tag
        shared = "" if workload.cache == "unique" else tag_text(prefix_tag).decode()
        mark = secrets.token_hex(16)
        if dataset:
            needed = dataset.conversations[:requests]
            bodies = (self._conversation(each, f"{shared}{mark}\n", mark, max_tokens) for each in needed)
            return Prompts(self._head(), tuple(bodies), new_tag(), tagged=not shared)
        words = max(self.words, self.fewest_words) - self.fewest_words
        common = min(words, max(round(workload.shared_prefix * (workload.input_tokens or 0)) - TAG_WORDS, 0))
        prefix = f"{shared}{filler(common, prefix_tag).decode()} " if shared else ""
        # Even a small model repeats a name, where it would ignore an order to repeat a code.
        canary = f" called {mark}. Name the ship in your first sentence" if workload.canary else mark
        text = f"{prefix}{mark}\n\n{_TASKS[workload.like]}{canary}."
        prompt = {"messages": [{"role": "user", "content": text}]} if workload.api == "chat" else {"prompt": text}
        template = Template(*self._body(prompt, max_tokens or workload.output_tokens).split(mark.encode()))
        own = words - common
        source = filler(own + _SPARE_WORDS, workload.seed)
        return Prompts(self._head(), (template,), new_tag(), filler=source, words=own, canary=workload.canary)

    def _conversation(self, conversation: Conversation, lead: str, mark: str, max_tokens: int | None) -> Template:
        first, *rest = conversation.messages
        content = first["content"] or ""
        led = lead + content if isinstance(content, str) else [{"type": "text", "text": lead}, *content]
        prompt = {"messages": [{**first, "content": led}, *rest], "tools": conversation.tools}
        limit = max_tokens or self.chosen.workload.output_tokens
        before, after = self._body(prompt, min(limit, conversation.max_tokens or limit)).split(mark.encode())
        return Template(before, b"", after)

    def _body(self, prompt: dict[str, Any], max_tokens: int) -> bytes:
        fields = {
            "model": self.endpoint.model,
            "stream": True,
            "stream_options": {"include_usage": True} if self.usage else None,
            "max_tokens": max_tokens,
            "ignore_eos": self.ignore_eos or None,
            **prompt,
            **self.chosen.workload.extra_body,
        }
        return json.dumps(
            {key: value for key, value in fields.items() if value is not None}, separators=(",", ":")
        ).encode()

    def _head(self) -> bytes:
        key = self.endpoint.api_key
        if key and not (key.isascii() and key.isprintable()):
            raise InvalidInput("api_key_invalid", "The API key has a character that no header can hold.")
        url = urlsplit(self.endpoint.url)
        path = "/v1/chat/completions" if self.chosen.workload.api == "chat" else "/v1/completions"
        lines = [
            f"POST {quote(url.path, safe='/%:@')}{path} HTTP/1.1",
            f"Host: {url.netloc}",
            f"User-Agent: anvil-serving/{__version__}",
            "Accept: text/event-stream",
            "Accept-Encoding: identity",
            "Content-Type: application/json",
            *([f"Authorization: Bearer {key}"] if key else []),
            "Content-Length: ",
        ]
        return "\r\n".join(lines).encode()


def new_tag() -> int:
    return secrets.randbelow(TAGS)
