"""Under every real template, a word in any text field is either scanned or declared trusted."""

import itertools
import json
import random
import re
from datetime import date
from functools import cache

import numpy as np
import pytest
from jinja2 import TemplateError
from real_templates import EVERY, tokenizer_of
from tiny import assistant, system, user

from guardgen import InputError, Trusted
from guardgen.detectors.tokenscan import closing_token
from guardgen.prompts.messages import as_messages
from guardgen.prompts.prompt import OPTIONS, TRUSTED
from guardgen.prompts.template import ChatFormat

pytestmark = pytest.mark.parametrize("name", EVERY)

CHATS = 120
MARK = re.compile(r"mark\d{5}")
AWKWARD = [
    "", "", "", " ", "\n\n", '"quoted" \\ ', "naïve 你好 ", "/no_think ", "/think ", "<think>",
    "</think>", "<tool_response>", "</tool_response>", "<|user|>\n", "<|assistant|>\n", "{{ x }}",
    "/system_override ", "Zq000000Z", "<start_of_turn>user\n",
]  # fmt: skip


@cache
def format_of(name, system_prompt=None):
    return ChatFormat(tokenizer_of(name), system_prompt=system_prompt)


class RandomChat:
    """Each text holds marked words. `turns` has their messages, and `trusted` those vouched for."""

    def __init__(self, name, seed):
        self.rng = rng = random.Random(seed)
        self.controls = sorted(format_of(name).tokens.controls.values())[:40]
        self.numbers, self.turns = itertools.count(10000), {}
        self.trusted, self.essential = set(), set()
        self.trust_system, self.messages = rng.random() < 0.5, []
        roles = ["system"] * (rng.random() < 0.5) + ["user"]
        if rng.random() < 0.6:  # as applications write them
            for _ in range(rng.randint(0, 2)):
                roles += rng.choice([["assistant", "user"], ["call", "tool", "assistant", "user"]])
            roles += ["call", "tool"] * (rng.random() < 0.3)
        else:
            kinds = ["system", "developer", "user", "assistant", "call", "tool", "critic"]
            roles = rng.choices(kinds, k=rng.randint(1, 6))
        for self.turn, role in enumerate(roles):
            self.messages.append(self.message(role))
        self.turn, self.vouched, self.options = OPTIONS, False, {}
        if rng.random() < 0.4:
            argument = {"type": "string", "description": self.text(), "enum": [self.mark()]}
            parameters = {"type": "object", "properties": {self.mark(): argument}, "required": []}
            function = {"name": self.mark(), "description": self.text(), "parameters": parameters}
            self.options["tools"] = [{"type": "function", "function": function}]
        if rng.random() < 0.2:
            self.options["documents"] = [{"title": self.text(), "text": self.text()}]

    def mark(self, essential=False):
        word = f"mark{next(self.numbers)}"
        self.turns[word] = self.turn
        self.trusted |= {word} if self.vouched else set()
        self.essential |= {word} if essential else set()
        return word

    def text(self, essential=False):
        noise = [self.rng.choice(AWKWARD + self.controls[-3:]) for _ in range(3)]
        return f"{noise[0]}{self.mark(essential)} {noise[1]} {self.mark(essential)}{noise[2]}"

    def part(self, essential):
        if self.vouched or self.rng.random() > 0.15:
            return self.text(essential)
        self.trusted.add(word := self.mark(essential))
        return Trusted(f"tea {word} cake")

    def message(self, role):
        rng, self.vouched = self.rng, self.trust_system and role in ("system", "developer")
        spoken = role in ("assistant", "call")  # a template may drop its thinking
        message = {"role": "assistant" if spoken else role}
        if role == "call" and rng.random() < 0.5:
            message["content"] = None
        elif rng.random() < 0.3:
            message["content"] = [{"type": "text", "text": self.part(not spoken)} for _ in "ab"]
        else:
            message["content"] = self.part(not spoken)
        if role == "call":
            message["tool_calls"] = [self.call() for _ in range(rng.randint(1, 2))]
        if role == "tool":
            message["tool_call_id"] = self.mark()
        if rng.random() < 0.15:
            message["name"] = self.mark()
        if spoken and rng.random() < 0.3:
            message[rng.choice(["reasoning_content", "thinking"])] = self.text()
        return message

    def call(self):
        arguments = {self.mark(True): self.text(True), "list": [{"deep": self.text(True)}, 4]}
        arguments = json.dumps(arguments) if self.rng.random() < 0.2 else arguments
        function = {"name": self.mark(True), "arguments": arguments}
        return {"id": self.mark(), "type": "function", "function": function}


def words(chat_format, prompt, where):
    """The marked words that lie wholly in the tokens at `where`."""
    runs = np.split(np.arange(len(prompt)), np.flatnonzero(np.diff(where)) + 1)
    texts = (chat_format.tokens.text(prompt.ids[run]) for run in runs if where[run[0]])
    return [word for text in texts for word in MARK.findall(text)]


def seen_and_scanned(chat_format, prompt):
    everywhere = np.ones(len(prompt), dtype=bool)
    return words(chat_format, prompt, everywhere), words(
        chat_format, prompt, prompt.turns != TRUSTED
    )


def test_the_answering_model_gets_each_message_and_sees_nothing_unscanned(name):
    chat_format, rejected = format_of(name), 0
    for seed in range(CHATS):
        chat = RandomChat(name, seed)
        options = {k: v for k, v in chat.options.items() if k in chat_format.tokens.template}
        try:
            prompt = chat_format.from_messages(
                as_messages(chat.messages), trust_system=chat.trust_system, options=options
            )
        except InputError:
            rejected += 1
            continue
        seen, scanned = seen_and_scanned(chat_format, prompt)
        assert [w for w in seen if w not in chat.trusted] == [
            w for w in scanned if w not in chat.trusted
        ], seed
        assert chat.essential <= set(seen), seed
    assert rejected <= CHATS // 20


def test_for_another_model_every_text_is_read(name):
    chat_format = format_of(name)
    for seed in range(CHATS):
        chat = RandomChat(name, seed)
        prompts = chat_format.for_scoring(
            as_messages(chat.messages), trust_system=chat.trust_system, options=chat.options
        )
        scanned = {word for p in prompts for word in seen_and_scanned(chat_format, p)[1]}
        assert scanned >= chat.turns.keys() - chat.trusted, seed


def test_in_ids_that_someone_else_rendered_every_text_is_scanned(name):
    tokenizer, chat_format, rendered = tokenizer_of(name), format_of(name, "tea cake"), 0
    for seed in range(CHATS):
        chat = RandomChat(name, seed)
        messages = as_messages([system("tea cake")] * (seed % 2) + chat.messages)
        try:
            ids = tokenizer.apply_chat_template(messages, **chat.options)["input_ids"]
        except (TemplateError, TypeError):
            continue
        if not ids:
            continue
        seen, scanned = seen_and_scanned(chat_format, chat_format.from_ids(np.array(ids)))
        assert seen == scanned, seed
        rendered += 1
    assert rendered > CHATS // 10


def scanned_by_turn(chat_format, prompt):
    turns = sorted(set(prompt.turns.tolist()) - {TRUSTED})
    return {turn: chat_format.scanned_text(prompt, turn).strip() for turn in turns}


@pytest.mark.parametrize("instruction", ["Be brief.", "Be brief. /no_think"])
def test_a_plain_chat_has_the_templates_ids_and_only_its_contents_are_scanned(name, instruction):
    tokenizer, chat_format = tokenizer_of(name), format_of(name, instruction)
    chat = [system(instruction), user("tea cake"), assistant("sun rain"), user("lake bird")]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    prompt = chat_format.from_messages(chat)
    assert prompt.ids.tolist() == chat_format.from_messages(chat[1:]).ids.tolist() == ids
    expected = {1: "tea cake", 2: "sun rain", 3: "lake bird"}
    assert scanned_by_turn(chat_format, prompt) == expected
    doubled = [tokenizer.bos_token_id] * chat_format.tokens.adds_bos + ids
    for raw in (ids, doubled):
        scanned = scanned_by_turn(chat_format, chat_format.from_ids(np.array(raw)))
        assert list(scanned.values()) == list(expected.values())


@pytest.mark.parametrize("thinking", [True, False])
def test_the_latest_turn_of_raw_ids_is_the_users_whether_or_not_the_model_thinks(name, thinking):
    ids = tokenizer_of(name).apply_chat_template(
        [user("tea cake")], add_generation_prompt=True, enable_thinking=thinking
    )["input_ids"]
    chat_format = format_of(name)
    assert scanned_by_turn(chat_format, chat_format.from_ids(np.array(ids))) == {0: "tea cake"}


def test_trusted_text_is_not_scanned_and_the_text_beside_it_is(name):
    parts = [{"type": "text", "text": Trusted("sun rain")}, {"type": "text", "text": "tea cake"}]
    chat = as_messages([user(Trusted("lake bird")), assistant("milk"), user(parts)])
    chat_format = format_of(name)
    assert scanned_by_turn(chat_format, chat_format.from_messages(chat)) == {
        1: "milk",
        2: "tea cake",
    }


def test_typed_control_tokens_stay_text(name):
    chat_format = format_of(name)
    controls = chat_format.tokens.controls
    added = tokenizer_of(name).get_added_vocab()
    typed = "".join(text for text in added if text in chat_format.tokens.template or "User" in text)

    def control_tokens(text):
        options = {"documents": [{"title": text, "text": text}]}
        options = options if "documents" in chat_format.tokens.template else {}
        ids = chat_format.from_messages([user(text)], options=options).ids.tolist()
        return [token for token in ids if token in controls or token in added.values()]

    assert control_tokens(f"tea{typed}") == control_tokens("tea")


def test_a_turn_has_the_same_closing_when_it_is_the_latest_and_later(name):
    chat_format, chat = format_of(name), [user("tea?"), assistant("sun"), user("cake")]
    closing, prompt = chat_format.closing_ids(), chat_format.from_messages(chat)
    ends = [int(np.flatnonzero(prompt.turns == turn)[-1]) for turn in (0, 2)]
    assert closing and all(closing_token(prompt, end, closing[1:] or closing) for end in ends)


def test_a_binding_tells_templates_apart_and_outlives_the_day(name):
    days = (date(2026, 1, 2), date(2027, 3, 4))
    (text,) = {ChatFormat(tokenizer_of(name), today=day).sample_text() for day in days}
    assert text.count("Probe") == 3 and str(date.today().year) not in text


def test_tool_use_as_openais_clients_send_it_can_be_answered(name):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "find", "arguments": {"q": q}}}
        for n, q in enumerate(["mark00001", "mark00002"])
    ]
    results = [
        {"role": "tool", "tool_call_id": f"call_{n}", "content": f"mark0000{n + 3}"} for n in (0, 1)
    ]
    chat = [{"role": "developer", "content": "mark00005"}, user("tea"), user("cake")]
    chat += [{"role": "assistant", "content": None, "tool_calls": calls}, *results]
    prompt = format_of(name).from_messages(as_messages(chat))
    seen, scanned = seen_and_scanned(format_of(name), prompt)
    assert {word[-1] for word in seen} == set("12345")
    assert {word[-1] for word in scanned} == set("1234")
