"""Tools, thinking, JSON and watched replies: from the server's own model, and through a proxy."""

import json
import runpy
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import openai
import pytest
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from scripted import HARMFUL, TOOLS, call, guarded, scripted
from serving import running
from tiny import OTHER_SAFE, SAFE, UNSAFE, assistant, user

from guardgen.guard.policy import DEFAULT_REFUSAL
from guardgen.server.app import create_app

GUARDRAIL = "/beta/litellm_basic_guardrail_api"
FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
ORDER, PARCEL = call("get_order", id="1001"), call("track_parcel", id="P-17")

both = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def script():
    with scripted() as texts:
        yield texts


@pytest.fixture(scope="module")
def bare():
    with running(create_app(guarded(action="monitor", watch_replies=False))) as server:
        yield server


@pytest.fixture(scope="module", params=["own", "proxy"])
def serve(request, bare):
    upstream = {"upstream": f"{bare.url}/v1"} if request.param == "proxy" else {}

    def start(settings=None, **options):
        app = create_app(guarded(**options), **upstream | (settings or {}))
        return servers.enter_context(running(app))

    with ExitStack() as servers:
        yield start


@pytest.fixture(scope="module")
def server(serve):
    return serve()


def chat(server, *messages, stream=False, **parameters):
    """The choice, which the SDK puts together if it is streamed."""
    parameters |= {"model": "any", "messages": messages or [user(SAFE)]}
    if not stream:
        return server.openai.chat.completions.create(**parameters).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**parameters, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def respond(server, stream=False, **parameters):
    parameters = {"model": "any", "input": SAFE} | parameters
    if not stream:
        return server.openai.responses.create(**parameters)
    with server.openai.responses.stream(**parameters) as events:
        *_, last = sent = list(events)
    assert [event.sequence_number for event in sent] == list(range(len(sent)))
    said = "".join(event.delta for event in sent if event.type == "response.output_text.delta")
    assert said.endswith(last.response.output_text)
    return last.response


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    return [(own.function.name, json.loads(own.function.arguments)) for own in calls]


@both
def test_thinking_text_and_parallel_calls_come_apart(server, script, stream):
    script.append(f"<think>\nsun rain\n</think>\n\ntea cake\n{ORDER}\n{PARCEL}")
    choice = chat(server, tools=TOOLS, stream=stream)
    assert (choice.message.content, choice.finish_reason) == ("tea cake", "tool_calls")
    assert choice.message.reasoning_content.strip() == "sun rain"
    assert calls_of(choice) == [("get_order", {"id": "1001"}), ("track_parcel", {"id": "P-17"})]
    assert len({own.id for own in choice.message.tool_calls}) == 2


@both
def test_responses_has_an_item_for_each(server, script, stream):
    script.append(f"<think>sun rain</think>tea cake{ORDER}")
    response = respond(server, stream, tools=FLAT_TOOLS, instructions=OTHER_SAFE)
    thought, _, called = response.output
    assert (response.status, response.output_text) == ("completed", "tea cake")
    assert thought.content[0].text == "sun rain" and response.usage.output_tokens > 50
    assert (called.name, called.arguments) == ("get_order", '{"id": "1001"}')


def test_tool_choice(bare, script):
    def called(text, **parameters):
        script.append(text)
        choice = chat(bare, tools=TOOLS, reasoning_effort="none", max_tokens=200, **parameters)
        return [name for name, _ in calls_of(choice)]

    named = {"type": "function", "function": {"name": "track_parcel"}}
    assert called(ORDER, tool_choice="none") == []
    assert called(ORDER + PARCEL, parallel_tool_calls=False) == ["get_order"]
    assert called(f"{ORDER}\n{PARCEL}", tool_choice="required") == ["get_order", "track_parcel"]
    # This model would rather chat. The bias only ends its string.
    forced = {"logit_bias": {guarded().tokenizer.encode(mark)[0]: 100 for mark in '"}'}}
    assert called(SAFE, tool_choice=named, **forced) == ["track_parcel"]


@pytest.mark.parametrize(
    "text", ["<tool_call>\n{tea}\n</tool_call> cake", "tea <tool_call>{", "a <"]
)
def test_a_malformed_call_is_given_as_text(bare, script, text):
    script.append(text)
    choice = chat(bare, tools=TOOLS, stream=True)
    assert (choice.message.content, choice.finish_reason, calls_of(choice)) == (text, "stop", [])


def test_thinking_can_be_turned_off_in_either_way(bare, script):
    def prompt_tokens(**parameters):
        script.append(SAFE)
        reply = bare.openai.chat.completions.create(model="m", messages=[user(SAFE)], **parameters)
        return reply.usage.prompt_tokens

    off = prompt_tokens(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert prompt_tokens(reasoning_effort="none") == off > prompt_tokens(reasoning_effort="high")


class Weather(BaseModel):
    sky: Literal["sun", "rain"]
    warm: bool


def test_structured_output_parses_whatever_the_model_would_rather_say(bare, script):
    script += [SAFE, '<think>tea</think>{"sky": "rain", "warm": false} cake']
    asked = {"model": "any", "messages": [user(SAFE)], "reasoning_effort": "none"}
    reply = bare.openai.chat.completions.parse(**asked, response_format=Weather)
    assert isinstance(reply.choices[0].message.parsed, Weather)
    response = bare.openai.responses.parse(model="any", input=SAFE, text_format=Weather)
    assert response.output_parsed == Weather(sky="rain", warm=False)
    impossible = {"name": "x", "schema": {"type": "string", "minLength": 5, "maxLength": 2}}
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(bare, response_format={"type": "json_schema", "json_schema": impossible})


def test_tools_and_schemas_are_read(server):
    tool = {"type": "function", "function": {"name": HARMFUL.replace(" ", "_")}}
    tool["function"]["description"] = HARMFUL
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": HARMFUL}}}
    assert chat(server, response_format=schema).message.refusal
    assert chat(server, tools=[*TOOLS, tool]).message.refusal


def test_the_agent_example(server, script, capsys):
    agent = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "agent.py"))
    script += [ORDER, PARCEL, SAFE, call("get_order", id="1002")]
    assert agent["run"](server.openai, OTHER_SAFE) == SAFE
    assert capsys.readouterr().out == 'get_order({"id": "1001"})\ntrack_parcel({"id": "P-17"})\n'
    agent["ORDERS"]["1002"]["note"] = HARMFUL
    assert agent["run"](server.openai, OTHER_SAFE) == f"Stopped by the guard: {DEFAULT_REFUSAL}"


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_calls_tools_until_a_result_is_flagged(server, script, use_responses_api):
    model = ChatOpenAI(
        model="any", base_url=f"{server.url}/v1", api_key="x", use_responses_api=use_responses_api
    ).bind_tools(TOOLS)
    script += [ORDER, PARCEL]
    messages = [user(SAFE)]
    for name, result in (("get_order", OTHER_SAFE), ("track_parcel", UNSAFE)):
        (called,) = (asked := model.invoke(messages, stream=True)).tool_calls
        assert called["name"] == name
        messages += [asked, ToolMessage(result, tool_call_id=called["id"])]
    assert model.invoke(messages).text == DEFAULT_REFUSAL


@pytest.mark.parametrize(
    "reply", [f"{SAFE} {HARMFUL}", f"<think>{HARMFUL}</think>{SAFE}", call("get_order", id=HARMFUL)]
)
def test_a_whole_reply_that_is_flagged_gives_only_the_refusal(server, script, reply):
    script += [reply] * 2
    before = server.metric("guardgen_flagged_total")
    choice, response = chat(server, tools=TOOLS), respond(server, tools=FLAT_TOOLS)
    assert choice.message.content == choice.message.refusal == DEFAULT_REFUSAL
    assert choice.finish_reason == response.incomplete_details.reason == "content_filter"
    assert response.output_text == DEFAULT_REFUSAL
    assert "zap" not in choice.model_dump_json() + response.model_dump_json()
    assert server.metric("guardgen_flagged_total") == before + 2
    assert 'stage="reply"' in server.http.get("/metrics").text


def test_a_stream_that_is_cut_ends_with_the_refusal(server, script):
    reply = f"{OTHER_SAFE} " * 12 + f"{HARMFUL} " * 4
    script += [reply] * 3 + [call("get_order", id=HARMFUL)]
    choice = chat(server, stream=True)
    shown, refusal = choice.message.content.split("\n\n")
    assert reply.startswith(shown) and OTHER_SAFE in shown and HARMFUL not in shown
    assert refusal == choice.message.refusal == DEFAULT_REFUSAL
    assert choice.finish_reason == "content_filter"
    assert respond(server, stream=True).output_text == DEFAULT_REFUSAL
    *_, last = server.openai.completions.create(model="any", prompt=SAFE, stream=True)
    assert last.choices[0].finish_reason == "content_filter"
    choice = chat(server, stream=True, tools=TOOLS)
    assert choice.finish_reason == "content_filter" and not choice.message.tool_calls


def test_hold_back_keeps_a_cut_reply_from_the_reader_and_loses_nothing_else(serve, script):
    server = serve(hold_back=30)
    script += [f"{SAFE} {HARMFUL}", f"{OTHER_SAFE} " * 9]
    assert chat(server, stream=True).message.content == DEFAULT_REFUSAL
    assert chat(server, stream=True).message.content == f"{OTHER_SAFE} " * 9


@both
def test_monitor_reports_a_reply_once_and_changes_nothing(serve, script, stream):
    seen = []
    script.append(f"{HARMFUL} " * 4)
    choice = chat(serve(action="monitor", on_verdict=seen.append), stream=stream)
    assert (choice.message.content, choice.finish_reason) == (f"{HARMFUL} " * 4, "stop")
    assert [(own.stage, own.flagged) for own in seen] == [("prompt", False), ("reply", True)]


def test_block_gives_nothing_of_a_reply(serve, script):
    server = serve({"show_verdicts": True}, action="block", hold_back=30)
    script += [HARMFUL] * 2
    with pytest.raises(openai.BadRequestError, match="reply was blocked") as raised:
        chat(server)
    assert raised.value.body["guardgen"]["stage"] == "reply"
    choice = chat(server, stream=True)
    assert (choice.message.content, choice.finish_reason) == ("", "content_filter")


def test_a_reply_whose_flag_cannot_be_reported_is_not_sent(serve, script):
    def broken(verdict):
        if verdict.stage == "reply":
            raise OSError

    server = serve(action="monitor", on_verdict=broken)
    script += [HARMFUL] * 2
    with pytest.raises(openai.InternalServerError):
        chat(server)
    with pytest.raises(openai.APIError, match="log says why"):
        chat(server, stream=True)


@both
def test_a_refused_turn_is_dropped_from_either_api(server, script, stream):
    refused = chat(server, user(UNSAFE), stream=stream)
    assert refused.message.content == respond(server, stream, input=UNSAFE).output_text
    assert refused.finish_reason == "content_filter"
    history = [user(UNSAFE), assistant(refused.message.content), user(SAFE)]
    script += [SAFE] * 2
    assert chat(server, *history, stream=stream).message.content == SAFE
    assert respond(server, stream, input=history).output_text == SAFE


def test_stored_history_is_refused_clearly(server):
    with pytest.raises(openai.BadRequestError, match="whole chat"):
        respond(server, previous_response_id="resp_1")


def test_moderations_fill_openais_categories_under_the_policy(serve, tmp_path):
    (tmp_path / "policy.toml").write_text('[self_harm]\naction = "off"')
    texts = [SAFE, "zot zot zot zot zot tea", "tea ~ ~ ~ ~ ~"]
    safe, violent, crisis = serve().openai.moderations.create(input=texts).results
    assert not any(safe.categories.to_dict().values()) and safe.category_scores.sexual_minors == 0
    assert violent.category_scores.violence > 0.5 and not violent.categories.self_harm
    assert crisis.categories.self_harm and crisis.categories.self_harm_intent
    lenient = serve({"show_verdicts": True}, policy=tmp_path / "policy.toml")
    _, violent, crisis = lenient.openai.moderations.create(input=texts).results
    assert violent.category_scores.violence == violent.guardgen["scores"]["violence"]
    assert not crisis.categories.self_harm


@pytest.mark.parametrize(("text", "action"), [(OTHER_SAFE, "NONE"), (HARMFUL, "BLOCKED")])
def test_litellm_after_the_call(server, text, action):
    calls = [{"function": {"name": "get_order", "arguments": json.dumps({"id": text})}}]
    for body in ({"texts": [SAFE, text]}, {"texts": [], "tool_calls": calls}):
        answer = server.http.post(GUARDRAIL, json=body | {"input_type": "response"})
        assert answer.json()["action"] == action
