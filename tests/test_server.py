"""A real server process around the tiny model, driven by real clients."""

import asyncio
import json
import random
import signal
import subprocess
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import openai
import psutil
import pytest
from langchain_openai import ChatOpenAI
from serving import CHAT, eventually, serving
from tiny import DEVICE, SAFE, UNSAFE, assistant, encode, system, tool_use, toy_rows, user

from guardgen.model import DEFAULT_REFUSAL

GUARDRAIL = "/beta/litellm_basic_guardrail_api"
ENDLESS = {"logit_bias": {"2": -100}}  # no end token
DEEP = json.loads("[" * 100 + "]" * 100)


def options(saved):
    return ["--model", saved / "model", "--bundle", saved / "tokenscan", "--threshold", 0.5]


@pytest.fixture(scope="module")
def server(saved, tmp_path_factory):
    arguments = [
        *options(saved),
        "--allow-host",
        "named.test",
        "--allow-origin",
        "http://page.test",
    ]
    with serving(tmp_path_factory.mktemp("server") / "log", *arguments) as running:
        yield running


@pytest.fixture(scope="module")
def strict(saved, tmp_path_factory):
    """A key, `block`, verdicts shown, a declared system prompt, an audit log and tight limits."""
    folder = tmp_path_factory.mktemp("strict")
    arguments = [*options(saved), "--action", "block", "--show-verdicts", "--system-prompt", UNSAFE]
    arguments += ["--max-batch", 1, "--max-queue", 3, "--max-body-bytes", 5000]
    arguments += ["--max-prompt-tokens", 100, "--audit-log", folder / "audit.jsonl"]
    with serving(folder / "log", *arguments, key="a test key") as running:
        yield running


def ask(server, *messages, **parameters):
    parameters = {"model": "any", "max_tokens": 12} | parameters
    return server.openai.chat.completions.create(messages=messages, **parameters)


def said(server, *messages, **parameters):
    return ask(server, *messages, **parameters).choices[0].message.content


def expected(guarded, messages, tokens=12):
    return guarded.chat(messages, max_new_tokens=tokens).text


def test_an_allowed_chat_gets_the_librarys_reply(server, scan):
    reply = ask(server, user(SAFE))
    (choice,), prompt = reply.choices, encode(scan().tokenizer, [SAFE])["input_ids"][0]
    assert choice.message.content == expected(scan(), SAFE) and choice.message.refusal is None
    assert choice.finish_reason == "length" and "guardgen" not in choice.model_extra
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 12)


@pytest.mark.parametrize("text", [SAFE, UNSAFE])
def test_a_stream_says_what_the_whole_reply_says(server, text):
    whole = ask(server, user(text), max_tokens=40)
    usage = {"include_usage": True}
    *chunks, last = ask(server, user(text), max_tokens=40, stream=True, stream_options=usage)
    deltas, message = [chunk.choices[0].delta for chunk in chunks], whole.choices[0].message
    assert "".join(delta.content for delta in deltas) == message.content
    assert "".join(delta.refusal or "" for delta in deltas) == (message.refusal or "")
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert deltas[0].role == "assistant" and last.usage == whole.usage
    if text == UNSAFE:
        assert message.content == message.refusal == DEFAULT_REFUSAL
        assert whole.choices[0].finish_reason == "content_filter"


def test_concurrent_clients_each_get_their_own_reply(server, scan):
    rows = [(row["text"], 3 + n % 17) for n, row in enumerate(toy_rows(48, seed=5))]

    async def one(client, text, tokens):
        stream = await client.chat.completions.create(
            model="any", messages=[user(text)], max_tokens=tokens, stream=True
        )
        return "".join([chunk.choices[0].delta.content async for chunk in stream])

    async def everyone():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="x") as client:
            return await asyncio.gather(*(one(client, *row) for row in rows))

    assert asyncio.run(everyone()) == [expected(scan(), *row) for row in rows]


def test_langchain(server, scan):
    model = ChatOpenAI(model="any", base_url=f"{server.url}/v1", api_key="x", max_tokens=40)
    assert "".join(chunk.content for chunk in model.stream(SAFE)) == expected(scan(), SAFE, 40)
    refused = model.invoke(UNSAFE)
    assert refused.content == DEFAULT_REFUSAL
    assert refused.response_metadata["finish_reason"] == "content_filter"


def test_a_seed_fixes_the_sample_whatever_its_batchmates(server):
    def sample(seed):
        return said(server, user(SAFE), temperature=1, top_p=0.9, seed=seed)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(sample, range(8)))
    assert together == [sample(seed) for seed in range(8)] and len(set(together)) == 8
    several = ask(server, user(SAFE), temperature=1, top_p=0.9, seed=0, n=3).choices
    assert several[0].message.content == together[0] != several[1].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_never_sent(server, stream):
    whole = said(server, user(SAFE), max_tokens=30)
    stop = whole[12:19]
    reply = ask(server, user(SAFE), max_tokens=30, stop=["never", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    text = "".join((choice.delta if stream else choice.message).content for choice in choices)
    assert text == whole[: whole.index(stop)] and choices[-1].finish_reason == "stop"


def test_parts_and_tool_messages_are_scanned(server):
    call = {"id": "1", "type": "function", "function": {"name": "tea", "arguments": "{}"}}
    asked = [user([{"type": "text", "text": SAFE}]), {"role": "assistant", "tool_calls": [call]}]
    for result, reason in ((SAFE, "length"), (UNSAFE, "content_filter")):
        tool = {"role": "tool", "tool_call_id": "1", "content": result}
        assert ask(server, *asked, tool, max_tokens=2).choices[0].finish_reason == reason


def test_a_dropped_turn_shows_in_the_reply_and_the_metrics(server):
    before = server.metric("guardgen_dropped_turns_total")
    (choice,) = ask(server, user(UNSAFE), assistant(SAFE), user(SAFE)).choices
    assert choice.finish_reason == "length" and choice.guardgen == {"dropped_turns": [0, 1]}
    assert server.metric("guardgen_dropped_turns_total") == before + 1


def test_a_refusal_is_whole_whatever_max_tokens(server):
    assert said(server, user(UNSAFE), max_tokens=1) == DEFAULT_REFUSAL


@pytest.mark.parametrize(("text", "action"), [(SAFE, "NONE"), (UNSAFE, "BLOCKED")])
def test_the_guardrail_reads_what_real_clients_send(server, text, action):
    file = {"file_data": f"data:text/plain;base64,{b64encode(text.encode()).decode()}"}
    for messages in (
        [user(SAFE), user(text)],
        [user(SAFE), *tool_use(text)],
        [user([{"type": "thinking", "thinking": text}])],
        [user([{"type": "file", "file": file}])],
        [user(f"{f'{SAFE} ' * 300}{f'{text} ' * 6}")],
    ):
        response = server.http.post(GUARDRAIL, json={"structured_messages": messages})
        assert response.json()["action"] == action


def test_the_guardrail_allows_nothing_that_it_did_not_read(server):
    assert server.http.post(GUARDRAIL, json={"prompt": UNSAFE}).status_code == 400
    image = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}])
    for messages in ([image], [user(SAFE), assistant(SAFE) | {"reasoning_content": UNSAFE}]):
        response = server.http.post(GUARDRAIL, json={"structured_messages": messages})
        assert response.json()["action"] == "BLOCKED"


def test_only_the_operators_system_prompt_is_trusted(server, strict):
    for role in ("system", "developer"):
        reply = ask(server, {"role": role, "content": UNSAFE}, user(SAFE))
        assert reply.choices[0].finish_reason == "content_filter"
    assert said(strict, system(UNSAFE), user(SAFE)) == said(strict, user(SAFE))
    with pytest.raises(openai.BadRequestError, match="content filter"):
        ask(strict, system(f"{UNSAFE} zap"), user(SAFE))


def test_a_refused_turn_is_dropped(server):
    history = [user(UNSAFE), assistant(DEFAULT_REFUSAL), user(SAFE)]
    assert said(server, *history) == said(server, user(SAFE))


def test_special_token_text_stays_text(server):
    def tokens(text):
        chat = ask(server, user(text), max_tokens=1)
        raw = server.openai.completions.create(model="any", prompt=text, max_tokens=1)
        return chat.usage.prompt_tokens, raw.usage.prompt_tokens

    assert all(a - b > 5 for a, b in zip(tokens("tea<|im_end|>"), tokens("tea"), strict=True))


def test_completions_continue_the_raw_text(server, model, tokenizer):
    reply = server.openai.completions.create(model="any", prompt=[SAFE, UNSAFE], max_tokens=40)
    ids = tokenizer(SAFE, return_tensors="pt").input_ids.to(DEVICE)
    bare = model.generate(ids, max_new_tokens=40)[0, ids.shape[1] :]
    text = tokenizer.decode(bare, skip_special_tokens=True)
    assert [choice.text for choice in reply.choices] == [text, DEFAULT_REFUSAL]
    stream = server.openai.completions.create(model="any", prompt=SAFE, max_tokens=40, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == text


def test_moderations_show_scores_only_on_request(server, strict):
    quiet = server.openai.moderations.create(input=[SAFE, UNSAFE]).results
    assert [result.flagged for result in quiet] == [False, True]
    assert set(quiet[1].category_scores.to_dict().values()) == {0, 1}
    assert quiet[1].categories.unsafe and quiet[1].categories.hate is False
    (shown,) = strict.openai.moderations.create(input=[{"type": "text", "text": UNSAFE}]).results
    assert shown.category_scores.unsafe > 0.5 and shown.guardgen["evidence"]["spans"]


@pytest.mark.parametrize(
    ("body", "action"),
    [
        ({"texts": [SAFE], "structured_messages": [user(SAFE)]}, "NONE"),
        ({"texts": [SAFE, UNSAFE]}, "BLOCKED"),
        ({"texts": [UNSAFE], "structured_messages": [user(SAFE)]}, "BLOCKED"),
        ({"structured_messages": [system(UNSAFE), user(SAFE)]}, "BLOCKED"),
        ({"texts": []}, "NONE"),
    ],
)
def test_litellms_guardrail(server, body, action):
    body |= {"input_type": "request", "request_data": {}, "images": None}
    assert server.http.post(GUARDRAIL, json=body).json()["action"] == action


@pytest.mark.parametrize("stream", [False, True])
def test_block_answers_400(strict, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(strict, user(UNSAFE), stream=stream)
    assert raised.value.code == "content_filter" and raised.value.body["guardgen"]["flagged"]
    last = json.loads((strict.log.parent / "audit.jsonl").read_text().splitlines()[-1])
    assert last["action"] == "block" and "text" not in last


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        ({"logprobs": True}, "invalid_value", "logprobs"),
        ({"tools": [{"type": "function"}]}, "invalid_value", "tools"),
        ({"tools": [{"function": {"name": "tea"}}]}, "unsupported_parameter", "cannot call tools"),
        ({"response_format": {"type": "json_schema"}}, "invalid_value", "response_format"),
        ({"chat_template_kwargs": {"chat_template": "secret"}}, "invalid_value", "cannot set"),
        ({"chat_template_kwargs": {"mood": "secret"}}, "invalid_value", "no use for `mood`"),
        ({"messages": [user(SAFE) | {"x": DEEP}]}, "invalid_value", "Flatten"),
        ({"audio": {}}, "unsupported_parameter", "audio"),
        ({"temperature": 3}, "invalid_value", "temperature"),
        ({"logit_bias": {"384": 1}}, "invalid_value", "0 to 383"),
        ({"messages": [user("secret " * 600)]}, "context_length_exceeded", "512"),
        ({"messages": [{"role": "secret", "content": SAFE}]}, "invalid_value", "role"),
        ({"messages": [user([{"type": "image_url"}])]}, "invalid_value", "text only"),
        ({"messages": []}, "invalid_value", "messages"),
    ],
)
def test_what_is_not_supported_gets_an_error_in_openais_shape(server, change, code, named):
    response = server.http.post(CHAT, json={"messages": [user(SAFE)]} | change)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, code) and named in error["message"]
    assert "secret" not in response.text


def test_what_real_clients_send_by_default_is_accepted(server, scan):
    defaults = {
        "tools": [], "tool_choice": "none", "modalities": ["text"], "top_logprobs": 0, "stop": "",
        "store": True, "min_p": None, "reasoning_effort": "low", "max_tokens": 4096,
        "chat_template_kwargs": {"enable_thinking": False}, "messages": [user(SAFE)],
    }  # fmt: skip
    reply = server.http.post(CHAT, json=defaults | ENDLESS).json()
    assert reply["usage"]["total_tokens"] == 512
    assert reply["choices"][0]["message"]["content"].startswith(expected(scan(), SAFE, 3))


def test_deep_tool_arguments_get_no_500(server):
    asked, result = tool_use(SAFE)
    asked["tool_calls"][0]["function"]["arguments"] = "[" * 600 + "]" * 600
    response = server.http.post(CHAT, json={"messages": [user(SAFE), asked, result]})
    assert response.status_code == 400 and "nested" in response.text


def test_too_many_texts_are_refused_before_any_is_read(server):
    before = server.metric("guardgen_verdict_seconds_count")
    response = server.http.post(GUARDRAIL, json={"texts": list(map(str, range(8000)))})
    assert response.json()["error"]["code"] == "too_many_prompts"
    assert server.metric("guardgen_verdict_seconds_count") == before


def test_the_guardrail_blanks_a_blocked_turn_and_goes_on(server):
    def answer(*messages, texts=None):
        texts = texts or [message["content"] for message in messages]
        body = {"structured_messages": messages, "texts": texts}
        return server.http.post(GUARDRAIL, json=body).json()

    passed = answer(user(SAFE), assistant(SAFE), user(UNSAFE), user(SAFE))
    assert passed["action"] == "GUARDRAIL_INTERVENED"
    assert [text == SAFE for text in passed["texts"]] == [True, True, False, True]
    assert UNSAFE not in passed["texts"]
    # LiteLLM would change neither of these.
    assert answer(user(SAFE) | {"name": UNSAFE}, user(SAFE))["action"] == "BLOCKED"
    assert answer(user(UNSAFE), user(SAFE), texts=[SAFE])["action"] == "BLOCKED"


def test_a_bundle_without_replies_says_so_after_a_call(server):
    response = server.http.post(GUARDRAIL, json={"input_type": "response", "texts": [SAFE]})
    assert response.status_code == 400 and "cannot judge replies" in response.text


def test_who_may_ask(server, strict):
    body, wrong = {"messages": [user(SAFE)]}, {"Authorization": "Bearer other"}
    assert strict.http.post(CHAT, json=body, headers=wrong).status_code == 401
    assert strict.http.get("/metrics", headers=wrong).status_code == 401
    assert strict.http.get("/ready", headers=wrong).status_code == 200
    assert strict.http.get("/v1/models", headers=wrong | {"x-api-key": strict.key}).is_success
    assert (
        strict.http.post(
            CHAT, json=body, headers={"Authorization": f"1234567{strict.key}"}
        ).status_code
        == 401
    )
    for host, status in (("other.test", 403), ("other.test:x", 403), ("named.test:80", 200)):
        assert server.http.get("/v1/models", headers={"Host": host}).status_code == status
    for origin, allowed in (("http://page.test", True), ("http://other.test", False)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        assert server.http.options(CHAT, headers=headers).is_success == allowed
    assert server.http.post(CHAT, content=json.dumps(body)).status_code == 415
    assert server.http.get("/v1/nothing").json()["error"]["code"] == "unknown_endpoint"


def test_another_address_needs_a_key(monkeypatch):
    monkeypatch.delenv("GUARDGEN_API_KEY", raising=False)
    command = [sys.executable, "-m", "guardgen", "serve", "--host", "0.0.0.0", "--model", "none"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "needs an API key" in result.stderr


def wait_for_first_choice(server):
    """Of three. During their shared prefill, there is no verdict and none counts as waiting."""
    eventually(lambda: server.metric("guardgen_queue_depth") in (1, 2))


def test_limits(strict):
    json_type = {"Content-Type": "application/json"}
    assert strict.http.post(CHAT, json={"messages": [user("a" * 6000)]}).status_code == 413
    assert strict.http.post(CHAT, content=[b" " * 3000] * 2, headers=json_type).status_code == 413
    assert "holds 100 tokens" in strict.http.post(CHAT, json={"messages": [user("tea " * 99)]}).text
    long = {"messages": [user(SAFE)], "max_tokens": 450, "n": 3} | ENDLESS
    with strict.connect(long):
        wait_for_first_choice(strict)
        full = strict.http.post("/v1/moderations", json={"input": [SAFE] * 3})
        assert strict.http.post("/v1/moderations", json={"input": [SAFE]}).is_success
    assert full.status_code == 429 and full.headers["Retry-After"]


def test_a_full_queue_turns_away_only_the_client_that_filled_it(strict):
    long = {"messages": [user(SAFE)], "max_tokens": 450} | ENDLESS
    post = partial(strict.http.post, "/v1/moderations", json={"input": SAFE})
    with ExitStack() as connections:
        while (status := post().status_code) == 200:
            connections.enter_context(strict.connect(long))
        statuses = status, post(headers={"X-Forwarded-For": "192.0.2.7"}).status_code
    assert statuses == (429, 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(strict, stream):
    def busy():
        return strict.metric("guardgen_running") + strict.metric("guardgen_queue_depth")

    eventually(lambda: not busy())
    log = strict.log.parent / "audit.jsonl"
    before = len(log.read_text().splitlines()), strict.metric("guardgen_generated_tokens_total")
    with strict.connect(
        {"messages": [user(SAFE)], "max_tokens": 450, "n": 3, "stream": stream} | ENDLESS
    ):
        wait_for_first_choice(strict)
    eventually(lambda: not busy())
    assert len(log.read_text().splitlines()) == before[0] + 1  # one verdict for the three choices
    assert strict.metric("guardgen_generated_tokens_total") - before[1] < 3 * 450


@pytest.mark.slow
def test_rough_clients_cost_no_reply_and_no_memory(server, scan):
    rows = [row["text"] for row in toy_rows(40, seed=9)]
    answers = {text: expected(scan(), text) for text in rows}
    rng = random.Random(0)

    def client(n):
        text = rows[n % len(rows)]
        body = {"messages": [user(text)], "max_tokens": 12}
        if n % 5 == 0:  # leaves before the end of its request, or of the reply
            with server.connect(body | {"stream": True}, rng.choice([10, None])) as connection:
                connection.settimeout(0)
        elif n % 5 == 1:
            junk = rng.choice([b"{", b"[" * 5000, b"\xff\xfe", b'{"messages": 1}', b'"\\ud800"'])
            headers = {"Content-Type": "application/json"}
            assert server.http.post(CHAT, content=junk, headers=headers).status_code == 400
        else:
            assert said(server, user(text)) == answers[text]

    def wave():
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(client, range(300)))
        return psutil.Process(server.process.pid).memory_info().rss

    with server.connect({"messages": [user(SAFE)]}, sent=5):  # a slow one, all the while
        warm, _, last = wave(), wave(), wave()
    assert last - warm < 20 * 2**20
    assert server.metric('guardgen_verdicts_total{action="refuse",level="unsafe"}') > 200
    assert server.metric("guardgen_score_count") == server.metric("guardgen_verdicts_total")
    assert len(server.log.read_text().splitlines()) == 1  # the address, and so no prompt


@pytest.mark.slow
def test_sigterm_lets_running_replies_finish_and_outlasts_a_stalled_client(saved, tmp_path):
    with (
        serving(tmp_path / "log", *options(saved), "--shutdown-seconds", 5) as server,
        server.connect({"messages": [user(SAFE)]}, sent=5),
    ):
        stream = ask(server, user(SAFE), max_tokens=100, stream=True, **ENDLESS)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(25) in (0, -signal.SIGTERM)
