"""`qmoe run`"""

from typing import Annotated, Any

from typer import Argument, Option

from ..options import Json, ModelDirectoryArgument, load_with_prefix_cache


@load_with_prefix_cache
def run(
    model_directory: ModelDirectoryArgument,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT|-]", help="Leave it out to chat. - reads the standard input.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="The longest answer. Default: as long as the context allows.")
    ] = None,
    temperature: Annotated[
        float | None,
        Option(metavar="T", help="0 always takes the likeliest token. Default: the model's own."),
    ] = None,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Sample among the K likeliest tokens; 0 for all.")
    ] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample among the top tokens with this total probability.")
    ] = None,
    min_p: Annotated[
        float | None, Option(metavar="P", help="Drop tokens below this fraction of the top probability.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="R", help="Above 1, discourages the tokens seen so far.")
    ] = None,
    presence_penalty: Annotated[
        float | None, Option(metavar="X", help="Subtracted from the logit of each token in the answer.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(metavar="X", help="The same, for each time that the token is there.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End the answer before this text. May be repeated.")
    ] = None,
    think: Annotated[
        bool | None,
        Option("--think/--no-think", help="Switch reasoning on or off. Default: the model's own."),
    ] = None,
    speculate: Annotated[
        bool, Option(" /--no-speculate", show_default=False, help="Draft no tokens. The answer is the same.")
    ] = True,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    steps: Annotated[int | None, Option(metavar="N", help="Diffusion: passes. Default: one a token.")] = None,
    block_length: Annotated[
        int | None, Option(metavar="N", help="Diffusion: tokens filled in together. Default: 32.")
    ] = None,
    json: Json = False,
    *,
    load_options: dict[str, Any],
) -> None:
    """Answer a prompt, or chat."""
    from ....custom_ops.errors import InputError
    from ....runtime.loading import load
    from ....runtime.output_parsers.options import RequestOptions
    from ..chat.conversation import Conversation
    from ..chat.prompts import read_all_input

    if raw and (system is not None or think is not None):
        raise InputError("--system and --think need the chat template. Leave them out, or --raw.")
    options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "stop": stop,
        "speculate": speculate,
        "steps": steps,
        "block_length": block_length,
    }
    RequestOptions.parse(options, template_reads=bool)  # refuse a bad option before the model loads
    model = load(model_directory, **load_options)
    if think is not None:
        options["template_arguments"] = model.tokenizer.format.thinking_arguments(think)
    conversation = Conversation(model, options, system, raw, as_json=json)
    if prompt is None:
        conversation.chat()
    else:
        conversation.generate_reply(read_all_input() if prompt == "-" else prompt)
