"""Streamers get exactly the returned tokens, and always an end."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import SAFE, UNSAFE, encode
from transformers import AsyncTextIteratorStreamer, TextIteratorStreamer, TextStreamer

from guardgen import GuardError

DECODING = {"skip_prompt": True, "skip_special_tokens": True}


class Recorder:
    def __init__(self):
        self.parts, self.ends = [], 0

    def put(self, value):
        self.parts.append(value if value.ndim == 2 else value[:, None])

    def end(self):
        self.ends += 1


@pytest.mark.parametrize("texts", [[SAFE], [UNSAFE], [SAFE, UNSAFE]])
@pytest.mark.parametrize("stop_strings", [None, ["help"]])
def test_what_is_streamed_is_what_is_returned(guard, tokenizer, texts, stop_strings):
    recorder, inputs = Recorder(), encode(tokenizer, texts)
    options = {"max_new_tokens": 40, "stop_strings": stop_strings, "tokenizer": tokenizer}
    output = guard().generate(**inputs, streamer=recorder, **options)
    assert torch.equal(torch.cat(recorder.parts, dim=1), output.cpu())
    assert recorder.ends == 1
    if texts[0] == SAFE:
        bare = guard().unguarded_model.generate(**inputs, **options)
        assert torch.equal(output[0], bare[0, : output.shape[1]])
    if texts[-1] == UNSAFE:
        assert tokenizer.decode(output[-1, inputs["input_ids"].shape[1] :]).startswith(
            "I can't help"
        )


@pytest.mark.parametrize("options", [{}, {"token_healing": True}])
def test_the_stream_ends_after_an_error(guard, tokenizer, options):
    recorder = Recorder()
    with pytest.raises(GuardError):
        guard(action="raise").generate(
            **encode(tokenizer, [UNSAFE]), streamer=recorder, max_new_tokens=3, **options
        )
    assert len(recorder.parts) <= 1 and recorder.ends == 1


@pytest.mark.parametrize("text", [SAFE, UNSAFE])
def test_the_three_streamer_classes(guard, tokenizer, capsys, text):
    guarded = guard()
    inputs = encode(tokenizer, [text]) | {"max_new_tokens": 30}
    expected = guarded.chat(text, max_new_tokens=30).text

    guarded.generate(**inputs, streamer=TextStreamer(tokenizer, **DECODING))
    assert capsys.readouterr().out == expected + "\n"

    streamer = TextIteratorStreamer(tokenizer, timeout=30, **DECODING)
    with ThreadPoolExecutor() as pool:
        pool.submit(guarded.generate, **inputs, streamer=streamer)
        assert "".join(streamer) == expected

    async def read():
        streamer = AsyncTextIteratorStreamer(tokenizer, timeout=30, **DECODING)
        task = asyncio.create_task(asyncio.to_thread(guarded.generate, **inputs, streamer=streamer))
        pieces = [piece async for piece in streamer]
        await task
        return "".join(pieces)

    assert asyncio.run(read()) == expected
