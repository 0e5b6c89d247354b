"""`/v1/chat/completions` and `/v1/completions`."""

from collections.abc import AsyncIterator
from contextlib import nullcontext

from starlette.responses import Response, StreamingResponse

from vltrain.engine.loop import EngineStopped
from vltrain.engine.request import Request
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation
from vltrain.serve.bodies import ChatBody, CompletionBody, Generating, several
from vltrain.serve.gate import Ticket
from vltrain.serve.generation import Generation
from vltrain.serve.replies import ChatReply, CompletionReply, Reply
from vltrain.serve.site import Site
from vltrain.serve.wire import Json, dumps, error_body


async def chat(site: Site, ticket: Ticket, body: ChatBody) -> Response:
    """Answer a conversation."""
    generation = Generation(site, ticket, body.n, body.n)
    await ticket.enter(body.n)
    name, served = site.model(body.model)
    sampling = await site.off_loop("text", served.sampling, body.sampling())

    def prepare(conversations: list[Conversation]) -> list[Request]:
        return site.service.prepare(served, served.prompt(conversations[0], sampling), sampling, generation.listeners())

    generation.submit(requests := await site.with_conversations(ticket, [body.messages], prepare))
    return await _respond(site, body, generation, ChatReply(name, body, [requests[0].prompt]))


async def complete(site: Site, ticket: Ticket, body: CompletionBody) -> Response:
    """Continue text or token ids, without the chat template."""
    given = several(body.prompt, body.n)
    generation = Generation(site, ticket, len(given) * body.n, body.n)
    await ticket.enter(len(given) * body.n)
    name, served = site.model(body.model)

    def prepare() -> list[Request]:
        sampling, requests = served.sampling(body.sampling()), []
        for index, each in enumerate(given):
            with located(f"prompt {index}") if len(given) > 1 else nullcontext():
                prompt = served.pipeline.encode_text(each, served.max_length, body.add_special_tokens)
                requests += served.requests(prompt, sampling, generation.listeners(index), is_chat=False)
        return requests

    generation.submit(requests := await site.off_loop("text", prepare))
    prompts = [request.prompt for request in requests[:: body.n]]
    return await _respond(
        site, body, generation, CompletionReply(name, body, prompts, given, served.pipeline.vocabulary)
    )


async def _respond(site: Site, body: Generating, generation: Generation, reply: Reply) -> Response:
    if body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy may hold the chunks back
        return StreamingResponse(_events(body, generation, reply), headers=headers, media_type="text/event-stream")
    answers = await generation.answers()
    return await site.off_loop("text", lambda: Json(reply.whole(answers)))


async def _events(body: Generating, generation: Generation, reply: Reply) -> AsyncIterator[str]:
    try:
        async for index, piece in generation.pieces():
            yield f"data: {dumps(reply.chunk(index, piece))}\n\n"
        if body.stream_options.get("include_usage"):
            yield f"data: {dumps(reply.usage_chunk())}\n\n"
    except (EngineStopped, UserError) as error:  # the status line has gone, so the client learns of it from an event
        yield f"data: {dumps(error_body(error))}\n\n"
    yield "data: [DONE]\n\n"
