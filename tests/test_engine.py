"""The server's batching, without HTTP."""

import queue
from contextvars import copy_context

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from serving import eventually
from tiny import SAFE, UNSAFE, make_model, toy_chats, toy_rows, user

from guardgen import BundleMismatch, GuardedModel, train
from guardgen.prompts.replies import Piece
from guardgen.server.engine import Engine
from guardgen.server.jobs import Finished
from guardgen.server.metrics import Metrics
from guardgen.server.planning import Planner
from guardgen.server.sampling import Sampler, choose
from guardgen.server.schemas import ChatRequest, Generation
from guardgen.server.settings import Settings
from guardgen.server.waiting import CLIENT, Lane, Waiting, lane_of

ROWS = [(row["text"] * (1 + n % 4), 4 + 5 * (n % 5)) for n, row in enumerate(toy_rows(14, seed=2))]


def started(guarded, max_batch):
    return Engine(guarded.runner, Settings(max_batch=max_batch), Metrics())


def planned(guarded, emit, text, **parameters):
    body = ChatRequest(messages=[user(text)], **parameters)
    (job,) = Planner(guarded.runner, Settings()).jobs(body, "id")
    for choice in (job, *job.others):
        choice.emit = emit
    return [job]


def as_client(address, call, *arguments):
    context = copy_context()
    context.run(CLIENT.set, address)
    return context.run(call, *arguments)


def served(guarded, rows, max_batch=4):
    """Each row's events. The batch is small, so later rows join replies that are under way."""
    engine, events = started(guarded, max_batch), [queue.SimpleQueue() for _ in rows]
    jobs = [
        planned(guarded, own.put, text, max_tokens=tokens, logit_bias=dict(*bias))
        for (text, tokens, *bias), own in zip(rows, events, strict=True)
    ]
    with engine._changed:  # so that they arrive together
        for own in jobs:
            engine.submit(own)
    engine.stop()
    return [[own.get() for _ in range(own.qsize())] for own in events]


def texts(results):
    def text(event):
        return event.text if isinstance(event, Piece) else getattr(event, "refusal", "") or ""

    return ["".join(map(text, events[1:])) for events in results]


def one_by_one(guarded, rows):
    return [guarded.chat(text, max_new_tokens=n).text for text, n in rows]


def test_batched_replies_equal_single_ones(guard, passes):
    results = served(guard(), ROWS)
    steps = passes.count(1)
    assert texts(results) == one_by_one(guard(), ROWS)
    assert steps < (passes.count(1) - steps) / 2
    scores = [events[0].verdict.score for events in results]
    assert scores == pytest.approx(guard().raw_scores([text for text, _ in ROWS]), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("gpt2", {}),
        ("mistral", {"sliding_window": 8}),
        (
            "gemma3_text",
            {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2},
        ),
        ("lfm2", {"full_attn_idxs": [1, 3]}),
        ("mamba", {"state_size": 4}),
    ],
)
def test_other_kinds_of_cache(tokenizer, model_type, sizes):
    model = make_model(model_type, **sizes)
    bundle = train(model, tokenizer, detector="latentshield", data=toy_chats()[:100])
    guarded = GuardedModel(model, tokenizer, bundle=bundle, action="monitor")
    assert texts(served(guarded, ROWS)) == one_by_one(guarded, ROWS)


@pytest.mark.parametrize("in_prefill", [True, False])
def test_a_failing_request_spares_its_batchmates(scan, model, tokenizer, caplog, in_prefill):
    seen = []
    guarded = scan(on_verdict=seen.append)
    rows = [(SAFE, 9), ("bird milk road", 9), ("book song", 9), (UNSAFE, 9)]
    wanted = one_by_one(guarded, rows)
    # The second row alone has this token: in its prompt, or forced into its reply.
    (fatal,) = tokenizer(" milk" if in_prefill else "~").input_ids
    rows[1] += ({fatal: 100},)

    def explode(module, args):
        if (args[0] == fatal).any():
            raise RuntimeError("a message that quotes the prompt")

    seen.clear()
    with model.get_input_embeddings().register_forward_pre_hook(explode):
        results = served(guarded, rows)
    assert [isinstance(events[-1], Exception) for events in results] == [False, True, False, False]
    assert np.delete(texts(results), 1).tolist() == np.delete(wanted, 1).tolist()
    assert len(seen) == len(rows) - in_prefill  # no verdict is given twice
    assert "RuntimeError" in caplog.text and "RuntimeError: a message" not in caplog.text


def test_a_watch_sees_each_token_once_also_when_its_batch_fails(full, model, tokenizer):
    (bad,), (fatal,) = tokenizer(" zap").input_ids, tokenizer("~").input_ids
    rows = [(SAFE, 40, {bad: 100}), ("book song", 9, {fatal: 100})]
    wanted = served(full(), rows[:1])[0][-1]

    def explode(module, args):
        if (args[0] == fatal).any():
            raise RuntimeError

    with model.get_input_embeddings().register_forward_pre_hook(explode):
        (*_, got), (*_, failure) = served(full(), rows)
    assert isinstance(failure, RuntimeError) and got.reason == "content_filter"
    assert got.completion_tokens == wanted.completion_tokens < 40
    assert got.flag.verdict.score == pytest.approx(wanted.flag.verdict.score, abs=1e-4)
    # The token that tips the score is judged also if it is the last.
    for count, reason in enumerate(["content_filter", "length"]):
        last = served(full(), [(SAFE, got.completion_tokens - count, {bad: 100})])[0][-1]
        assert last.reason == reason


@pytest.mark.parametrize(("requests", "n"), [(1, 16), (8, 5)])
def test_requests_of_many_choices_leave_room_for_another(scan, requests, n):
    guarded, heavy, light = scan(), [], []
    engine, endless = started(guarded, 8), {"logit_bias": {2: -100}, "max_tokens": 450, "n": n}
    jobs = [planned(guarded, heavy.append, SAFE, stream=True, **endless) for _ in range(requests)]
    choices = [choice for (job,) in jobs for choice in (job, *job.others)]
    for own in jobs:
        engine.submit(own)
    eventually(lambda: len(heavy) > 80)
    engine.submit(planned(guarded, lambda event: light.append(heavy[:]), SAFE, max_tokens=3))
    eventually(lambda: len(light) == 3)
    for choice in choices:
        choice.done = True
    engine.stop()
    assert not any(isinstance(event, Finished) for event in light[-1])


def test_a_client_with_many_requests_leaves_room_for_another(scan, model):
    guarded, heavy, light, rows = scan(), [], [], []
    engine = Engine(guarded.runner, Settings(max_batch=8, max_queue=12), Metrics())
    endless = {"logit_bias": {2: -100}, "max_tokens": 450, "stream": True}
    jobs = [planned(guarded, heavy.append, SAFE, **endless) for _ in range(20)]
    block = model.model.layers[0]
    with block.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        for own in jobs:  # one by one, so that the first few begin in the quick lane
            as_client("heavy", engine.submit, own)
            eventually(lambda own=own: own[0].reply or jobs.index(own) >= 8)
        eventually(lambda: rows[-3:] == [8] * 3)  # alone, it has the whole batch
        assert not engine.has_room(1, "heavy") and not engine.has_room(1)
        as_client("light", engine.check_room, 1)
        short = planned(guarded, light.append, "book song", max_tokens=5)
        as_client("light", engine.submit, short)
        eventually(lambda: light and isinstance(light[-1], Finished))
        assert not any(isinstance(event, Finished) for event in heavy)
        for (job,) in jobs:
            job.done = True
        engine.stop()
    assert max(rows) == 8  # the short chat did not pay for a step of nine rows
    assert texts([light]) == one_by_one(guarded, [("book song", 5)])


def test_long_replies_that_cannot_share_a_batch_give_way_to_a_short_one(scan, monkeypatch):
    monkeypatch.setattr("guardgen.server.engine._QUICK_SHARE", 1e6)
    monkeypatch.setattr("guardgen.server.batch._CHEAP_PADDING", 0)
    guarded, heavy, light = scan(), [], []
    engine, endless = started(guarded, 8), {"logit_bias": {2: -100}, "stream": True}
    (job,) = planned(guarded, heavy.append, SAFE, max_tokens=450, n=2, **endless)
    as_client("heavy", engine.submit, [job])
    eventually(lambda: job.reply and len(job.reply.ids) > 80)
    short = planned(guarded, lambda _: light.append(len(job.reply.ids)), "a", max_tokens=20)
    as_client("light", engine.submit, short)
    engine.stop()
    assert len(short[0].reply.ids) == 20 and light[-1] - light[0] < 4 and light[-1] < 450


def test_one_request_after_another_cannot_stall_a_reply_at_every_step(scan):
    guarded, waiting = scan(), Waiting(max_batch=8, budget=1024)
    as_client("light", waiting.add, planned(guarded, print, SAFE), [])
    running, lanes = waiting.take(Lane.QUICK, []), []
    for _ in range(4):
        as_client("heavy", waiting.add, jobs := planned(guarded, print, "tea " * 50), running)
        lanes.append(lane_of(jobs[0]))
        assert waiting.take(lanes[-1], running) == jobs
    assert (lanes[0], lanes[-1], lane_of(running[0])) == (Lane.QUICK, Lane.CROWDED, Lane.QUICK)


def test_the_client_with_the_fewest_slots_gets_the_next(scan):
    guarded, waiting, sent = scan(), Waiting(max_batch=4, budget=1024), {}
    for client, count in (("first", 20), ("second", 6)):
        for jobs in (planned(guarded, print, SAFE) for _ in range(count)):
            as_client(client, waiting.add, jobs, [])
            sent[jobs[0]] = client
    assert [sent[job] for job in waiting.take(Lane.CROWDED, [])] == ["first", "second"] * 2


def test_a_long_prompt_gives_way_between_blocks(scan, model, monkeypatch):
    monkeypatch.setattr("guardgen.server.engine._QUICK_SHARE", 1e6)
    monkeypatch.setattr("guardgen.server.engine.batch_tokens", lambda _: 1024)
    guarded, order, long = scan(), [], f"{SAFE} " * 80
    engine = started(guarded, 4)
    short = planned(guarded, order.append, "book song", max_tokens=5)

    def arrive(_, args):
        if args[0].shape[1] > 300 and not order:
            engine.submit(short)

    with model.model.layers[0].register_forward_pre_hook(arrive):
        engine.submit(planned(guarded, order.append, long, max_tokens=5, n=2))
        eventually(lambda: sum(isinstance(event, Finished) for event in order) == 3)
    engine.stop()
    assert texts([order[:3]]) == one_by_one(guarded, [("book song", 5)])
    assert order[3].verdict.score == pytest.approx(guarded.raw_scores([long])[0], abs=1e-4)
    assert texts([order[4:]]) == [one_by_one(guarded, [(long, 5)])[0] * 2]


def test_no_verdict_means_no_token(scan):
    def broken(verdict):
        raise OSError

    results = served(scan(on_verdict=broken), [(SAFE, 5), (UNSAFE, 5)])
    assert [[type(event) for event in events] for events in results] == [[OSError]] * 2


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [1, 0, 0, 0]),
        ({"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 3}, [0.526, 0.316, 0.158, 0]),
        ({"logit_bias": {3: 100}}, [0, 0, 0, 1]),
        ({"frequency_penalty": 2}, [0.25] * 4),
        ({"repetition_penalty": 3}, [0, 1, 0, 0]),
    ],
)
def test_sampling(model, options, shares):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]], device=model.device).log()
    sampler, tokens = Sampler(Generation(seed=0, **options), model, np.array([0])), []
    for _ in range(1 if "repetition_penalty" in options else 2500):
        tokens += choose([sampler], logits)
        sampler.append(tokens[-1])
    assert np.bincount(tokens, minlength=4) / len(tokens) == pytest.approx(shares, abs=0.025)


@pytest.mark.parametrize(
    ("config", "allowed"),
    [
        ({}, set(range(50))),
        ({"min_p": 0.97}, {0, 1, 2, 3}),
        ({"top_k": 3, "bad_words_ids": [[1]]}, {0, 2, 3}),
    ],
)
def test_what_a_request_leaves_open_is_what_generate_would_use(config, allowed):
    model = make_model()
    model.generation_config.update(do_sample=True, **config)
    sampler = Sampler(Generation(seed=0), model, np.array([0]))
    logits = torch.arange(384, device=model.device).expand(1000, -1) * -0.01
    assert set(choose([sampler] * 1000, logits)) == allowed


def test_the_binding_is_checked_again_when_an_adapter_is_switched_on(bundle_of, tokenizer):
    config = LoraConfig(target_modules="all-linear", lora_alpha=400, init_lora_weights=False)
    model = get_peft_model(make_model(), config)
    with model.disable_adapter():
        guarded = GuardedModel(model, tokenizer, bundle=bundle_of("tokenscan"), threshold=0.5)
        assert texts(served(guarded, [(SAFE, 3)])) == one_by_one(guarded, [(SAFE, 3)])
    ((event,),) = served(guarded, [(SAFE, 3)])
    assert isinstance(event, BundleMismatch)
