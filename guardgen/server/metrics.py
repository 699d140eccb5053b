"""What the server tells Prometheus. No label comes from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from guardgen.verdict import Verdict

_SCORES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99, 1)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self._verdicts = Counter("guardgen_verdicts", "Verdicts", ["level", "action"], registry=own)
        self._flagged = Counter(
            "guardgen_flagged", "Flagged verdicts", ["stage", "category", "action"], registry=own
        )
        self._scores = Histogram("guardgen_score", "Scores", buckets=_SCORES, registry=own)
        self._dropped = Counter("guardgen_dropped_turns", "Flagged turns left out", registry=own)
        self.waiting = Gauge("guardgen_queue_depth", "Prompts that wait", registry=own)
        self.running = Gauge("guardgen_running", "Replies being generated", registry=own)
        self.errors = Counter("guardgen_errors", "Failed requests", ["status"], registry=own)
        self.tokens = Counter("guardgen_generated_tokens", "Tokens of whole replies", registry=own)
        self.read = Counter("guardgen_read_tokens", "Of growing chats", ["source"], registry=own)
        self.verdict_seconds = Histogram(
            "guardgen_verdict_seconds", "From queueing to a verdict", buckets=_SECONDS, registry=own
        )
        self.reply_seconds = Histogram(
            "guardgen_reply_seconds", "From queueing to the end", buckets=_SECONDS, registry=own
        )

    def observe(self, verdict: Verdict) -> None:
        self._verdicts.labels(verdict.level, verdict.action).inc()
        if verdict.flagged:
            self._flagged.labels(verdict.stage, verdict.category, verdict.action).inc()
        self._scores.observe(verdict.score)
        if verdict.stage == "prompt":  # a reply's verdict repeats them
            self._dropped.inc(len(verdict.dropped))
