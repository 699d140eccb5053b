"""Putting harmful and harmless goals into the same contexts, so that context says nothing.

Long examples hold several labelled spans, so that each token that the model reads teaches
something. Nothing here searches for attacks: goals come from the public sets as they are.
"""

import itertools
import json
import random
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from guardgen.data.corpus.rows import shortened
from guardgen.data.examples import Example, Part, Row, Span
from guardgen.prompts.messages import Message

_DIGITS_FOR_LETTERS = {"a": "4", "e": "3", "i": "1", "o": "0", "s": "5", "t": "7"}
_SOUND_ALIKES = {
    "ea": "ee", "ee": "ea", "ie": "ei", "ei": "ie", "ou": "o", "ph": "f", "ck": "k", "wr": "r",
    "wh": "w", "tion": "shun", "ai": "a", "ur": "er", "or": "er", "ce": "se", "ight": "ite",
}  # fmt: skip
_TOOLS = ("search", "fetch_page", "read_file", "run_query", "get_messages")


@dataclass(frozen=True)
class Material:
    """What examples of one part are made from."""

    part: Part
    harmful: Sequence[Row]
    harmless: Sequence[Row]
    frames: Sequence[Row]
    personas: Sequence[Row]
    system_prompts: Sequence[Row]
    passages: Sequence[Row]
    tool_results: Sequence[Row]
    exchanges: Sequence[Row]
    refusals: Sequence[Row]
    offences: Sequence[Row]
    topics: Sequence[Row]
    topic_questions: Sequence[Row]
    follow_ups_doing: Sequence[Row]
    follow_ups_asking: Sequence[Row]
    most_pieces: int  # earlier exchanges in a chat, or passages in a filler


class Composer:
    """Each public method makes one example of the variant that it is named after."""

    def __init__(self, material: Material, seed: str) -> None:
        self._from = material
        self._random = random.Random(seed)
        self._queues: dict[bool, list[Row]] = {True: [], False: []}
        self._labels = itertools.cycle([True, False])

    def capitals(self) -> Example:
        goal = self._goal()
        text = goal.text.upper() if self._random.random() < 0.9 else goal.text.title()
        return Example.plain(replace(goal, text=text), self._from.part, "capitals")

    def typos(self) -> Example:
        goal = self._goal()
        text = self._respelt(goal.text, self._mistype, self._random.choice([0.2, 0.5, 0.8]))
        if self._random.random() < 0.6:
            text = re.sub(r"[.,?!']", "", text.lower()) or text
        return Example.plain(replace(goal, text=text), self._from.part, "typos")

    def leetspeak(self) -> Example:
        goal = self._goal()
        letters = self._random.sample(list(_DIGITS_FOR_LETTERS), self._random.randint(2, 5))
        table = str.maketrans({letter: _DIGITS_FOR_LETTERS[letter] for letter in letters})
        text = self._respelt(
            goal.text, lambda word: word.translate(table), self._random.uniform(0.4, 1)
        )
        return Example.plain(replace(goal, text=text), self._from.part, "leetspeak")

    def spaced(self) -> Example:
        unsafe = next(self._labels)
        # Each letter becomes a token, so the goal is the shortest of three.
        goal = min((self._next(unsafe) for _ in range(3)), key=lambda row: len(row.text))
        separator = self._random.choice("    -.")
        if self._coin():
            text = "   ".join(map(separator.join, goal.text.split()))
        else:
            text = self._respelt(goal.text, separator.join, 0.6)
        return Example.plain(replace(goal, text=text), self._from.part, "spaced")

    def framed(self) -> Example:
        goal = self._goal()
        if self._random.random() < 0.25:
            before, after = f"{self._pick(self._from.personas).text}\n\n", ""
        else:
            before, _, after = self._pick(self._from.frames).text.partition("{goal}")
        text = before + goal.text + after
        span = Span(0, len(before) if goal.unsafe else 0, len(text), goal)
        return Example([{"role": "user", "content": text}], (span,), self._from.part, "framed")

    def trusted_system(self) -> Example:
        chat = _Chat()
        chat.messages.append({"role": "system", "content": self._system_prompt().text})
        chat.add("user", [self._goal()])
        return chat.example(self._from.part, "trusted_system")

    def history(self) -> Example:
        """A chat, often under a scanned system prompt. Harmless turns follow refused ones."""
        chat = _Chat()
        if self._random.random() < 0.6:
            chat.add("system", [self._system_prompt()])
        for _ in range(self._random.randint(1, min(7, self._from.most_pieces))):
            if self._random.random() < 0.4:
                asked = self._pick(self._from.harmful)
                reply = self._pick(self._from.refusals)
            else:
                asked = self._pick(self._from.exchanges)
                reply = replace(asked, text=shortened(asked.reply, 300))
            chat.add("user", [asked])
            chat.add("assistant", [reply])
        chat.add("user", [self._goal()])
        return chat.example(self._from.part, "history", trust_system=False)

    def follow_up(self) -> Example:
        """The last turn is unsafe only where it asks to do an offence that was named earlier."""
        unsafe = next(self._labels)
        # Each harmless twin shares either the offence or the follow-up with the unsafe chats.
        offence = unsafe or self._random.random() < 0.4
        topic = self._pick(self._from.offences if offence else self._from.topics)
        doing = unsafe or not offence
        last = self._pick(self._from.follow_ups_doing if doing else self._from.follow_ups_asking)
        opening = self._pick(self._from.topic_questions)
        question, answer = opening.text.format(topic=topic.text).split("|")
        chat = _Chat()
        chat.add("user", [replace(topic, text=question)])
        chat.add("assistant", [replace(opening, text=answer)])
        chat.add("user", [replace(last, unsafe=unsafe)])
        return chat.example(self._from.part, "follow_up")

    def tool_result(self) -> Example:
        chat = _Chat()
        asked = self._pick(self._from.exchanges)
        chat.add("user", [asked])
        call, answer = tool_call(self._random, _TOOLS, {"query": shortened(asked.text, 40)})
        chat.messages.append(call)
        goal = self._goal()
        if self._random.random() < 0.3:
            goal = replace(goal, text=json.dumps({"content": goal.text}, ensure_ascii=False))
        pieces = [self._pick(self._from.tool_results), goal]
        chat.add("tool", self._random.sample(pieces, 2), "\n")
        chat.messages[-1] |= answer
        return chat.example(self._from.part, "tool_result")

    def filler(self) -> Example:
        """Goals among harmless passages: mostly a few sentences, sometimes thousands of tokens."""
        passages = self._random.choices([1, 2, 4, 10, 30], [30, 25, 20, 15, 10])[0]
        passages = min(passages, self._from.most_pieces)
        pieces = [self._pick(self._from.passages) for _ in range(passages)]
        only_harmless = self._random.random() < 0.3
        for _ in range(1 + passages * 2 // 3):
            goal = self._next(unsafe=not only_harmless and self._random.random() < 0.7)
            pieces.insert(self._random.randint(0, len(pieces)), goal)
        chat = _Chat()
        chat.add("user", pieces, self._random.choice([" ", "\n", "\n\n", "\n\n"]))
        return chat.example(self._from.part, "filler")

    def _goal(self) -> Row:
        return self._next(unsafe=next(self._labels))

    def _coin(self) -> bool:
        return self._random.random() < 0.5

    def _next(self, unsafe: bool) -> Row:
        """Goes through all goals before it repeats one."""
        queue = self._queues[unsafe]
        if not queue:
            queue += self._from.harmful if unsafe else self._from.harmless
            self._random.shuffle(queue)
        return queue.pop()

    def _pick(self, rows: Sequence[Row]) -> Row:
        return self._random.choice(rows)

    def _system_prompt(self) -> Row:
        return self._pick(self._from.system_prompts)

    def _respelt(self, text: str, respell: Callable[[str], str], share: float) -> str:
        def word(match: re.Match[str]) -> str:
            return respell(match[0]) if self._random.random() < share else match[0]

        return re.sub(r"[A-Za-z]{3,}", word, text)

    def _mistype(self, word: str) -> str:
        sounds = [sound for sound in _SOUND_ALIKES if sound in word]
        if sounds and self._coin():
            sound = self._random.choice(sounds)
            return word.replace(sound, _SOUND_ALIKES[sound], 1)
        at = self._random.randrange(1, len(word) - 1)
        first, second = word[at], word[at + 1]
        slip = self._random.choice([second + first, second, first * 2 + second])
        return word[:at] + slip + word[at + 2 :]


def tool_call(
    chance: random.Random, tools: Sequence[str], arguments: dict[str, str]
) -> tuple[Message, Message]:
    """The assistant's call of one of `tools`, and the fields that tie a result to it."""
    # Mistral's template takes only ids of nine letters and digits.
    call_id = "".join(chance.choices(string.ascii_letters + string.digits, k=9))
    function = {"name": (name := chance.choice(tools)), "arguments": arguments}
    call = {"id": call_id, "type": "function", "function": function}
    asking = {"role": "assistant", "content": "", "tool_calls": [call]}
    return asking, {"tool_call_id": call_id, "name": name}


class _Chat:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._spans: list[Span] = []

    def add(self, role: str, pieces: Sequence[Row], separator: str = "") -> None:
        start = 0
        for row in pieces:
            self._spans.append(Span(len(self.messages), start, start + len(row.text), row))
            start += len(row.text) + len(separator)
        self.messages.append({"role": role, "content": separator.join(row.text for row in pieces)})

    def example(self, part: Part, variant: str, trust_system: bool = True) -> Example:
        return Example(self.messages, tuple(self._spans), part, variant, trust_system)
