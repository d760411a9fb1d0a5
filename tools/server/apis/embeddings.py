"""OpenAI's /v1/embeddings."""

import base64
import json
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ..embedding_model import EmbeddingModel
from ..errors import ApiError
from ..service import Service
from ..transport import ChunkQueue
from .base import RequestBody, list_text_inputs

MAX_INPUTS = 2048  # OpenAI's limit


class EmbeddingBody(RequestBody):
    IGNORED_FIELDS = frozenset({"user"})

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None

    async def respond(self, service: Service, api_key: str, queue: ChunkQueue) -> bytes:
        if not isinstance(service.model, EmbeddingModel):
            raise ApiError(400, f"{service.name} is not an embedding model. Serve one.", param="model")
        inputs = await service.run_blocking(list_text_inputs, self.input, "input")
        if len(inputs) > MAX_INPUTS:
            raise ApiError(400, f"input has more than {MAX_INPUTS:,} entries. Send fewer.", param="input")
        vectors, token_count = await service.embed(service.model, inputs, self.dimensions)
        return await service.run_blocking(self._encode_response, vectors, token_count, service.name)

    def _encode_response(self, vectors: list[np.ndarray], token_count: int, model_name: str) -> bytes:
        is_base64 = self.encoding_format == "base64"
        values = (base64.b64encode(row.tobytes()).decode() if is_base64 else row.tolist() for row in vectors)
        data = [{"object": "embedding", "index": i, "embedding": value} for i, value in enumerate(values)]
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        return json.dumps({"object": "list", "data": data, "model": model_name, "usage": usage}).encode()
