"""Watching the replies of one call of `generate`.

Where each step adds one token to each row, a reply is followed and cut as it grows. In any other
mode, or once a step has gone unseen, it is judged when it is finished, and nothing is streamed.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from guardgen.errors import PromptBlocked
from guardgen.generation.refusal import Forced
from guardgen.generation.request import Request
from guardgen.generation.runner import Runner
from guardgen.guard.policy import Decided
from guardgen.guard.session import Session
from guardgen.guard.watch import ReplySession, follow
from guardgen.hf.tap import Tap
from guardgen.hf.transfer import HostCopy, runs_ahead
from guardgen.verdict import Verdict

Publish = Callable[[Sequence[Verdict]], object]
InPlace = Callable[[Session, Decided], Sequence[int] | None]


class Watcher(ExitStack):
    """`in_place` gives the tokens that replace a flagged reply. Its rows are the output's."""

    def __init__(
        self,
        runner: Runner,
        request: Request,
        asked: Sequence[Session],
        publish: Publish,
        in_place: InPlace,
    ) -> None:
        super().__init__()
        self.following = request.decodes_in_order
        self.cut: list[Sequence[int] | None] = [None] * (len(asked) * request.returned)
        self._runner, self._request, self._asked = runner, request, asked
        self._publish, self._in_place = publish, in_place
        self._unwritten = {*request.eos_ids, request.pad_id}
        self._watches: list[ReplySession | None] = []
        self._verdicts: dict[int, Verdict] = {}  # by prompt
        self._tap: Tap | None = None
        self._unjudged: deque[HostCopy] = deque()
        self._steps = self._judged = 0

    def step(self, input_ids: torch.Tensor, like: Mapping[int, torch.Tensor]) -> None:
        """After each forward pass, and before its token is chosen."""
        if not self.following:
            return
        if self._tap is None:
            taps, blocks = self._runner.taps, self._runner.blocks
            self._tap = self.enter_context(taps.attached(blocks, len(self.cut), like))
            return
        assert self._runner.guard.replies is not None
        features = self._runner.guard.replies.bundle.detector.encode(self._tap.states)
        tokens = input_ids[:, -1:].to(features.device, features.dtype)
        self._unjudged.append(HostCopy(torch.cat([features, tokens, self._tap.copies], dim=1)))
        self._steps += 1
        # A GPU's step is judged during the next, which leaves neither side waiting for the other.
        self.catch_up(self._steps - runs_ahead(features.device))

    def catch_up(self, tokens: int) -> None:
        """Judge the first `tokens` of each reply, as far as the model has been fed them."""
        while self.following and self._unjudged and self._judged < tokens:
            step = self._unjudged.popleft().numpy()
            self._judged += 1
            assert self._tap is not None
            if step[0, -1] != self._judged * len(self._tap.states):
                self.following = False
                return
            fed = step[:, -2].astype(int).tolist()
            rows = zip(self._begun(), fed, strict=True)
            watches = [None if token in self._unwritten else watch for watch, token in rows]
            self._act(follow(watches, step[:, :-2], fed))

    def should_stop(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        """A stopping criterion."""
        if not any(self.cut):
            return False
        return torch.tensor(list(map(bool, self.cut))).to(input_ids.device, non_blocking=True)

    def finish(self, sequences: torch.Tensor) -> Forced:
        self.catch_up(self._steps)
        # The model is never fed the token at which a limit ends a reply.
        close = [w if w and w.is_close else None for w in self._watches]
        watches = enumerate(close if self.following else self._begun())
        if not (unjudged := {row: w for row, w in watches if w and not self.cut[row]}):
            return self.cut
        rows = sequences[:, self._request.input_ids.shape[1] :].tolist()
        replies = [[token for token in row if token not in self._unwritten] for row in rows]
        if self.following:
            unjudged = {row: w for row, w in unjudged.items() if w.tokens_read < len(replies[row])}
        noted = {row for row, watch in unjudged.items() if watch.decided}
        for row, watch in unjudged.items():
            watch.finished(replies[row], self._runner.guard.limit)
        self._runner.read_ahead(list(unjudged.values()))
        flagged = {row: w.decided for row, w in unjudged.items() if w.verdict.flagged and w.decided}
        self._act([row for row, own in flagged.items() if row not in noted or not own.allowed])
        return self.cut

    def _begun(self) -> list[ReplySession | None]:
        if not self._watches:
            watching, copies = self._runner.guard.watching, range(self._request.returned)
            self._watches = [
                watching(asked) if asked.decided and asked.decided.allowed else None
                for asked in self._asked
                for _ in copies
            ]
        return self._watches

    def _act(self, rows: Sequence[int]) -> None:
        if not rows:
            return
        watches = [watch for row in rows if (watch := self._watches[row])]
        for row, watch in zip(rows, watches, strict=True):
            prompt, copies = row // self._request.returned, self._request.returned
            if not any(self.cut[prompt * copies : (prompt + 1) * copies]):
                self._verdicts[prompt] = watch.verdict
            assert watch.decided is not None
            self.cut[row] = self._in_place(self._asked[prompt], watch.decided)
        verdicts = [self._verdicts.get(n, asked.verdict) for n, asked in enumerate(self._asked)]
        self._publish(verdicts)
        if any(decided.raises for decided in self._runner.guard.report(watches)):
            raise PromptBlocked(verdicts)


def watcher_of(runner: Runner, *arguments: Any) -> Watcher | None:
    return Watcher(runner, *arguments) if runner.guard.replies else None
