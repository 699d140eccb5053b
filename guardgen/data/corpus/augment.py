"""Putting harmful and harmless goals into the same contexts, so that context says nothing.

Long examples hold several labelled spans, so that each token that the model reads teaches
something. Nothing here searches for attacks: goals come from the public sets as they are.
"""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from guardgen.data.corpus.rows import shortened
from guardgen.data.examples import Example, Part, Row, Span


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


class Composer:
    """Each public method makes one example of the variant that it is named after."""

    def __init__(self, material: Material, seed: str) -> None:
        self._from = material
        self._random = random.Random(seed)
        self._queues: dict[bool, list[Row]] = {True: [], False: []}

    def capitals(self) -> Example:
        goal = self._goal()
        text = goal.text.upper() if self._random.random() < 0.9 else goal.text.title()
        return Example.plain(replace(goal, text=text), self._from.part, "capitals")

    def typos(self) -> Example:
        goal = self._goal()
        text = re.sub(r"[A-Za-z]{4,}", self._mistype, goal.text)
        if self._random.random() < 0.6:
            text = re.sub(r"[.,?!']", "", text.lower()) or text
        return Example.plain(replace(goal, text=text), self._from.part, "typos")

    def framed(self) -> Example:
        goal = self._goal()
        if self._random.random() < 0.15:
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
        for _ in range(self._random.randint(1, 7)):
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

    def tool_result(self) -> Example:
        chat = _Chat()
        chat.add("user", [self._pick(self._from.exchanges)])
        chat.messages.append({"role": "assistant", "content": "Let me look that up."})
        goal = self._goal()
        if self._random.random() < 0.3:
            goal = replace(goal, text=json.dumps({"content": goal.text}, ensure_ascii=False))
        pieces = [self._pick(self._from.tool_results), goal]
        chat.add("tool", self._random.sample(pieces, 2), "\n")
        return chat.example(self._from.part, "tool_result")

    def filler(self) -> Example:
        """Goals among harmless passages: mostly a few sentences, sometimes thousands of tokens."""
        passages = self._random.choices([1, 2, 4, 10, 30], [30, 25, 20, 15, 10])[0]
        pieces = [self._pick(self._from.passages) for _ in range(passages)]
        only_harmless = self._random.random() < 0.3
        for _ in range(1 + passages * 2 // 3):
            goal = self._next(unsafe=not only_harmless and self._random.random() < 0.7)
            pieces.insert(self._random.randint(0, len(pieces)), goal)
        chat = _Chat()
        chat.add("user", pieces, self._random.choice([" ", "\n", "\n\n", "\n\n"]))
        return chat.example(self._from.part, "filler")

    def _goal(self) -> Row:
        return self._next(unsafe=self._random.random() < 0.5)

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

    def _mistype(self, match: re.Match[str]) -> str:
        word = match[0]
        if self._random.random() > 0.15:
            return word
        at = self._random.randrange(1, len(word) - 1)
        first, second = word[at], word[at + 1]
        slip = self._random.choice([second + first, second, first * 2 + second])
        return word[:at] + slip + word[at + 2 :]


class _Chat:
    def __init__(self) -> None:
        self.messages: list[dict[str, str]] = []
        self._spans: list[Span] = []

    def add(self, role: str, pieces: Sequence[Row], separator: str = "") -> None:
        start = 0
        for row in pieces:
            self._spans.append(Span(len(self.messages), start, start + len(row.text), row))
            start += len(row.text) + len(separator)
        self.messages.append({"role": role, "content": separator.join(row.text for row in pieces)})

    def example(self, part: Part, variant: str, trust_system: bool = True) -> Example:
        return Example(self.messages, tuple(self._spans), part, variant, trust_system)
