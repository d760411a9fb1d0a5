"""No request body causes an internal error."""

import pytest
from chatting.fuzzing import VALID_BODIES, find_internal_errors
from qmoe.tools.server.app import POST_ROUTES


@pytest.mark.parametrize("path", sorted(POST_ROUTES.keys() - {"/v1/embeddings"}))  # which has its own model
def test_mutated_bodies_succeed_or_are_refused(server, script, path):
    script("abc")  # so that a request whose token limit was removed ends too
    assert find_internal_errors(server, path, VALID_BODIES[path], path, 60) == ([], {200, 400})
    assert server.request_json(path="/health")[1]["answers"] == 0
