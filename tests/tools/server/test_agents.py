"""Agent frameworks finish a tool loop with only a base URL and a key set."""

import asyncio

import pytest

CALL = (
    "<think>\nHm.\n</think>\n\n"
    '<tool_call>\n{"name": "get_temperature", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


def get_temperature(city: str) -> str:
    """The temperature in a city."""
    return f"17 degrees in {city}"


@pytest.fixture(scope="module")
def runner():
    """One event loop, since the frameworks share their HTTP connections between runs."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def prompts(server, script, monkeypatch):
    url = f"http://127.0.0.1:{server.port}"
    for name, value in {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "key",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "key",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # which would upload to OpenAI
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    return script(CALL, "It is mild.")


def assert_loop_finished(output, prompts):
    assert output == "It is mild." and len(prompts) == 2
    assert "Hm." in prompts[1] and "<tool_response>\n17 degrees in Oslo" in prompts[1]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_openai_agents_sdk(runner, prompts, is_streamed):
    from agents import Agent, Runner, function_tool

    async def run_agent():
        agent = Agent(name="Forecaster", instructions="Be brief.", tools=[function_tool(get_temperature)])
        if not is_streamed:
            return await Runner.run(agent, "Is it warm?")
        result = Runner.run_streamed(agent, "Is it warm?")
        async for _ in result.stream_events():
            pass
        return result

    assert_loop_finished(runner.run(run_agent()).final_output, prompts)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(runner, prompts, provider, is_streamed):
    from pydantic_ai import Agent

    async def run_agent():
        agent = Agent(f"{provider}:tiny", instructions="Be brief.", tools=[get_temperature])
        if not is_streamed:
            return (await agent.run("Is it warm?")).output
        async with agent.run_stream("Is it warm?") as result:
            return await result.get_output()

    assert_loop_finished(runner.run(run_agent()), prompts)
