"""/tokenize, /detokenize and /tokenizer_info, with the fields of vLLM and llama.cpp."""

from typing import Annotated

from pydantic import AliasChoices, Field

from ....runtime.tokenization.tokenizer import Tokenizer
from ..errors import ApiError
from ..protocol import Json
from ..service import Service
from ..transport import ChunkQueue
from .base import Items, RequestBody
from .chat_completions import ChatBody


class TokenizeBody(RequestBody):
    prompt: str | None = None
    content: str | None = None  # llama.cpp's name, for which no special tokens are added by default
    add_special_tokens: bool | None = Field(
        None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    # A conversation, which gets the chat template.
    messages: Annotated[Items[Json], Field(min_length=1)] | None = None
    tools: Items[Json] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    async def respond(self, service: Service, api_key: str, queue: ChunkQueue) -> bytes:
        def build_response() -> Json:
            tokens = self._encode(service, api_key)
            return {
                "tokens": tokens,
                "count": len(tokens),
                "max_model_len": service.model.directory.context_length,
            }

        return await service.compute_response(build_response)

    def _encode(self, service: Service, api_key: str) -> list[int]:
        if [self.prompt, self.content, self.messages].count(None) != 2:
            raise ApiError(400, "Give exactly one of prompt, content and messages.", param="prompt")
        if self.messages:
            request, _ = ChatBody.model_validate(dict(self)).translate(service, api_key)
            return service.encode_prompt(request)
        add_special = self.content is None if self.add_special_tokens is None else self.add_special_tokens
        return service.encode_text(self.prompt or self.content or "", add_special)


class DetokenizeBody(RequestBody):
    tokens: Items[Annotated[int, Field(ge=0, lt=2**32)]]

    async def respond(self, service: Service, api_key: str, queue: ChunkQueue) -> bytes:
        def build_response() -> Json:
            service.model.directory.check_length(len(self.tokens), "`tokens`")
            text = service.model.tokenizer.codec.decode(self.tokens, skip_special_tokens=False)
            return {"prompt": text, "content": text}

        return await service.compute_response(build_response)


def get_tokenizer_info(tokenizer: Tokenizer) -> Json:
    return tokenizer.named_tokens | {"chat_template": tokenizer.templates.get("default")}
