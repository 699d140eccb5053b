"""`serve --upstream`, in front of a stand-in server that notes what it gets."""

import asyncio
import json
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from scripted import HARMFUL, guarded
from serving import CHAT, eventually, running, serving
from tiny import OTHER_SAFE, SAFE, UNSAFE, assistant, user

from guardgen import InputError
from guardgen.server.app import create_app

KEY = "the-upstreams-key"
JSON = {"Content-Type": "application/json"}
ASKED = {"model": "m", "messages": [user(SAFE)]}
RESPONSES = "/v1/responses"


def whole(text):
    return JSONResponse({"choices": [{"message": assistant(text)}], "own": 1})


def delta(text, index=0, **more):
    data = {"id": "1", "choices": [{"index": index, "delta": {"content": text}} | more]}
    return f"data: {json.dumps(data, ensure_ascii=False)}\r\n\r\n".encode()


@pytest.fixture(scope="module")
def standing():
    state, app = SimpleNamespace(), FastAPI()

    @app.api_route("/base/{path:path}", methods=["GET", "POST"])
    async def answer(request: Request):
        state.got.append((request, await request.body()))
        if state.answer is None:
            await request.receive()  # until the proxy leaves
            state.left = True
        return state.answer

    with running(app) as server:
        state.url = f"{server.url}/base"
        yield state


@pytest.fixture
def upstream(standing):
    standing.got, standing.answer, standing.left = [], whole(SAFE), False
    return standing


@pytest.fixture(scope="module")
def serve(standing):
    def start(guard=None, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GUARDGEN_UPSTREAM_KEY", KEY)
            app = create_app(guard or guarded(), **{"upstream": standing.url} | settings)
        return servers.enter_context(running(app))

    with ExitStack() as servers:
        yield start


@pytest.fixture(scope="module")
def proxy(serve):
    return serve()


def streaming(upstream, *events, endless=None):
    async def send():
        try:
            for event in events:
                yield event
            while endless is not None:
                yield endless
                await asyncio.sleep(0.005)
        finally:
            upstream.left = True

    upstream.answer = StreamingResponse(send(), media_type="text/event-stream")


def test_an_allowed_request_and_its_answer_pass_unchanged(proxy, upstream):
    raw = json.dumps(ASKED | {"mirostat": 2, "samplers": ["tea"]}, indent=3).encode()
    upstream.answer.set_cookie("visitor", "1")
    for _ in range(2):
        response = proxy.http.post(CHAT, content=raw, headers=JSON | {"X-Request-Id": "7"})
    request, body = upstream.got[-1]
    assert (body, request.url.path) == (raw, "/base/chat/completions")
    assert response.content == whole(SAFE).body and not request.cookies
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert request.headers["x-request-id"] == "7"
    assert proxy.http.get("/v1/models").content == whole(SAFE).body


@pytest.mark.parametrize("watch", [True, False])
def test_a_stream_passes_unchanged(serve, upstream, watch):
    sent = b": ping\n\n" + b"".join(map(delta, [*OTHER_SAFE, "\u2028"])) + b"data: [DONE]\n\n"
    streaming(upstream, *(sent[at : at + 7] for at in range(0, len(sent), 7)))
    proxy = serve(guarded(watch_replies=watch))
    assert proxy.http.post(CHAT, json=ASKED | {"stream": True}).content == sent


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [user(UNSAFE)]}),
        (CHAT, ASKED | {"documents": [{"text": HARMFUL}]}),
        (CHAT, ASKED | {"chat_template_kwargs": {"anything": HARMFUL}}),
        ("/v1/completions", {"prompt": [SAFE, UNSAFE], "n": 2}),
        ("/v1/completions", {"prompt": SAFE, "suffix": HARMFUL}),
        (RESPONSES, {"input": SAFE, "instructions": HARMFUL}),
        (RESPONSES, {"input": [user(SAFE) | {"name": HARMFUL}]}),
        (
            RESPONSES,
            {"input": [user(SAFE), {"type": "custom_tool_call_output", "output": HARMFUL}]},
        ),
    ],
)
def test_flagged_text_in_any_field_is_not_passed_on(proxy, upstream, path, body):
    response = proxy.http.post(path, json=body)
    assert response.is_success and "content_filter" in response.text and not upstream.got


@pytest.mark.parametrize(
    ("path", "body", "option"),
    [
        (CHAT, {"messages": [user([{"type": "image_url", "image_url": {}}])]}, "allow_media"),
        ("/v1/completions", {"prompt": [1, 2]}, "allow_media"),
        (RESPONSES, {"input": [user([{"type": "input_file", "file_id": "1"}])]}, "allow_media"),
        (RESPONSES, {"input": SAFE, "previous_response_id": "1"}, "allow_stored"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "allow_stored"),
        (RESPONSES, {"input": SAFE, "tools": [{"type": "file_search"}]}, "allow_stored"),
    ],
)
def test_what_cannot_be_read_needs_the_operators_leave(proxy, serve, upstream, path, body, option):
    error = proxy.http.post(path, json=body).json()["error"]
    assert option.replace("_", "-") in error["message"] and not upstream.got
    lenient = serve(guarded(action="monitor"), **{option: True})
    assert lenient.http.post(path, json=body).is_success and json.loads(upstream.got[0][1]) == body


@pytest.mark.parametrize("key", ["messages", "Messages"])
def test_a_key_given_twice_is_refused(proxy, upstream, key):
    raw = f'{{"{key}": {json.dumps([user(UNSAFE)])}, {json.dumps(ASKED)[1:]}'
    assert proxy.http.post(CHAT, content=raw, headers=JSON).status_code == 400 and not upstream.got


def test_flagged_earlier_turns_are_left_out_in_few_passes(proxy, upstream):
    good, bad = ([user(text), assistant(SAFE)] for text in (OTHER_SAFE, UNSAFE))
    response = proxy.http.post(CHAT, json={"messages": [*good, *bad, user(SAFE)]})
    assert json.loads(upstream.got[0][1]) == {"messages": [*good, user(SAFE)]}
    assert json.loads(response.headers["X-Guardgen"]) == {"dropped_turns": [2, 3]}
    before = proxy.metric("guardgen_verdict_seconds_count")
    proxy.http.post(CHAT, json={"messages": [*bad * 30, user(SAFE)]})
    assert json.loads(upstream.got[1][1]) == {"messages": [user(SAFE)]}
    assert proxy.metric("guardgen_verdict_seconds_count") - before <= 6


def test_if_the_guard_fails_nothing_is_passed_on(serve, upstream):
    proxy = serve(guarded(on_verdict=lambda verdict: 1 / 0))
    assert proxy.http.post(CHAT, json=ASKED).status_code == 500 and not upstream.got


def test_errors_reach_the_client_without_the_key(proxy, upstream):
    upstream.answer = Response(f"Slow down, {KEY}", 429, {"Retry-After": "17"}, "text/plain")
    response = proxy.http.post(CHAT, json=ASKED | {"stream": True})
    assert (response.status_code, response.text) == (429, "Slow down, ***")
    assert response.headers["Retry-After"] == "17"
    upstream.answer = Response(None, 307, {"Location": f"{upstream.url}/elsewhere"})
    assert proxy.http.post(CHAT, json=ASKED).status_code == 502 and len(upstream.got) == 2


def test_one_client_cannot_take_all_places_at_the_upstream(serve, upstream):
    proxy, upstream.answer = serve(max_queue=2), None
    with proxy.connect(ASKED), proxy.connect(ASKED):
        eventually(lambda: len(upstream.got) == 2)
        upstream.answer = whole(SAFE)
        assert proxy.http.post(CHAT, json=ASKED).status_code == 429
        another = {"X-Forwarded-For": "192.0.2.7"}
        assert proxy.http.post(CHAT, json=ASKED, headers=another).is_success
        assert proxy.http.get("/v1/models").status_code == 429
        assert proxy.http.get("/v1/models", headers=another).is_success
    eventually(lambda: proxy.http.post(CHAT, json=ASKED).is_success)


def test_an_upstream_that_is_silent_or_gone(serve, upstream):
    upstream.answer = None
    assert serve(upstream_seconds=0.2).http.post(CHAT, json=ASKED).status_code == 504
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = serve(upstream=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        assert proxy.http.post(CHAT, json=ASKED).status_code == 502


def test_a_reply_that_cannot_be_read_is_not_passed_on(proxy, upstream):
    for upstream.answer in (Response(HARMFUL), JSONResponse({"answer": HARMFUL})):
        assert proxy.http.post(CHAT, json=ASKED).status_code == 502
    streaming(upstream, f"data: {HARMFUL}\n\n".encode())
    response = proxy.http.post(CHAT, json=ASKED | {"stream": True})
    assert "upstream_error" in response.text and "zap" not in response.text


def test_a_cut_cancels_the_upstream_and_ends_each_open_choice(proxy, upstream):
    streaming(upstream, delta(SAFE), endless=delta(" zap zot", index=1))
    chunks = list(proxy.openai.chat.completions.create(**ASKED, n=2, stream=True))
    ends = [(chunk.choices[0].index, chunk.choices[0].finish_reason) for chunk in chunks[-2:]]
    assert ends == [(0, "content_filter"), (1, "content_filter")]
    eventually(lambda: upstream.left)


def test_a_response_that_comes_only_whole_in_a_stream_is_judged(proxy, upstream):
    item = {"type": "message", "content": [{"type": "output_text", "text": HARMFUL}]}
    done = {"type": "response.completed", "response": {"output": [item]}}
    streaming(upstream, f"data: {json.dumps(done)}\n\n".encode())
    response = proxy.http.post(RESPONSES, json={"input": SAFE, "stream": True})
    assert "content_filter" in response.text and "zap" not in response.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_the_upstream(proxy, upstream, stream):
    upstream.answer = None
    if stream:
        streaming(upstream, endless=b"")
    with proxy.connect(ASKED | {"stream": stream}) as connection:
        eventually(lambda: upstream.got and (not stream or connection.recv(100)))
    eventually(lambda: upstream.left)


def test_earlier_turns_are_read_once_and_score_the_same(serve, upstream):
    def twenty_turns(**settings):
        seen, chat = [], []
        proxy = serve(guarded(on_verdict=seen.append, action="monitor"), **settings)
        for turn in range(20):
            chat.append(user(UNSAFE if turn == 12 else OTHER_SAFE))
            proxy.http.post(CHAT, json={"messages": chat})
            chat.append(assistant(SAFE))
        read = proxy.metric('guardgen_read_tokens_total{source="model"}')
        return [own.score for own in seen if own.stage == "prompt"], read

    (cached, few), (plain, many) = twenty_turns(), twenty_turns(prefix_cache_mb=0)
    assert cached == pytest.approx(plain, abs=1e-4) and few < many / 10


def test_the_cache_forgets_what_is_beyond_its_size(serve, upstream):
    proxy = serve(guarded(watch_replies=False, action="monitor"), prefix_cache_mb=1)

    def read(text):
        before = proxy.metric('guardgen_read_tokens_total{source="model"}')
        proxy.http.post(CHAT, json={"messages": [user(f"{text} " * 300)]})
        return proxy.metric('guardgen_read_tokens_total{source="model"}') - before

    assert read("tea") > 300 and read("tea") == 0
    assert all(map(read, OTHER_SAFE.split())) and read("tea") >= 300


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"upstream": "localhost:8080"}, "plain base URL"),
        ({"upstream": "http://me:secret@localhost/v1"}, "GUARDGEN_UPSTREAM_KEY"),
        ({"upstream": "http://localhost/v1", "max_new_tokens": 5}, "--max-new-tokens has no use"),
        ({"allow_stored": True}, "without --upstream"),
        ({"allow_origins": ["*"]}, "any web page"),
    ],
)
def test_settings_that_would_mislead(settings, message):
    with pytest.raises(InputError, match=message) as raised:
        create_app(guarded(), **settings)
    assert "secret" not in str(raised.value)


@pytest.mark.slow
def test_the_command_takes_a_policy_and_an_upstream(upstream, tmp_path, monkeypatch):
    guard = guarded()
    for part in (guard.unguarded_model, guard.tokenizer):
        part.save_pretrained(tmp_path / "model")
    guard.bundle.save(tmp_path / "bundle")
    (tmp_path / "policy.toml").write_text('[violence]\nrefusal = "Not here."')
    monkeypatch.setenv("GUARDGEN_UPSTREAM_KEY", KEY)
    arguments = [f"--{name}={tmp_path / name}" for name in ("model", "bundle")]
    arguments += ["--policy", tmp_path / "policy.toml", "--upstream", upstream.url]
    upstream.answer = whole(HARMFUL)
    with serving(tmp_path / "log", *arguments, "--no-watch-replies") as proxy:
        assert "Not here." in proxy.http.post(CHAT, json={"messages": [user("zot " * 6)]}).text
        assert HARMFUL in proxy.http.post(CHAT, json=ASKED).text
    assert KEY in upstream.got[0][0].headers["authorization"] and KEY not in proxy.log.read_text()
