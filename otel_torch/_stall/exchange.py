"""Rounds in which the ranks compare notes, through the job's store.

One key, `alarm`, holds the latest round. A troubled rank opens the next round by compare-and-set, and
the one that wins leads it. Every rank that sees the round appends its state. The leader judges, and
closes the round with the outcome. Round numbers only grow, so what an earlier attempt of the job left
in the store is simply a round that is over.

By arithmetic, a stall among 16,384 ranks costs the store about 32,768 requests and 8 MB, and their longer period of
polling adds up to 4 s.

All of it runs on a thread of its own, because a call to a frozen store blocks past any timeout.
"""

from collections.abc import Callable
from json import dumps, loads
from typing import NamedTuple

from otel_torch._base.guard import Guard, warn_once
from otel_torch._base.threads import Worker
from otel_torch._base.unmocked import time
from otel_torch._schema import names
from otel_torch._signals.hub import Hub
from otel_torch._stall.observer import Observer
from otel_torch._stall.state import AllClear, LeaseState, OtherVersion, RankState, Verdict
from otel_torch._stall.verdict import judge
from otel_torch._torch.store import Store, StoreGone

CHECKS_PER_SECOND = 4096  # Of all ranks together.
SHORTEST_PERIOD = 0.5
ANSWER_TIME = 2.5
CLAIM_PATIENCE = 0.5
SECOND_CHANCE = 1.5
RANKS_PER_KEY = 1024  # A store takes values of up to 8 MB.
MAX_POSTED_LEASES = 64
MAX_STACKS_OF_WAITERS = 256


class Outcome(NamedTuple):
    """What every rank learns from a round."""

    kind: str | None
    fatal: bool = False
    signature: str = ""  # Equal for two verdicts on the same stall.
    retry: float = 0.0
    once: bool = False  # A server waits between any two requests, and that is said only the first time.

    @classmethod
    def of(cls, result: Verdict | AllClear) -> "Outcome":
        if isinstance(result, AllClear):
            return cls(None, retry=result.seconds)
        waiting = result.waiter.waiting if result.waiter else None
        where = (waiting.group, waiting.issued.seq) if waiting else None
        if result.pattern == names.Pattern.WORKING and result.culprit and not result.waiters:
            where = (result.culprit.file, result.culprit.line)  # The report needs the loop that it was last in.
        once = result.pattern == names.Pattern.IDLE
        signature = names.Pattern.IDLE if once else repr((result.kind, list(result.culprits[:4]), where))
        return cls(result.kind, result.fatal, signature, once=once)


class Conclusion(NamedTuple):
    outcome: Outcome
    verdict: Verdict | None = None  # Only the leader has these two.
    stack: str | None = None


def check_period(world_size: int) -> float:
    return max(SHORTEST_PERIOD, world_size / CHECKS_PER_SECOND)


class Exchange:
    def __init__(
        self,
        hub: Hub,
        observer: Observer,
        open_store: Callable[[], Store],
        conclude: Callable[[Conclusion], object],
        store: Store | None = None,
    ) -> None:
        """`store` is what `open_store` returns, where that is open already."""
        self._hub = hub
        self._observer = observer
        self._open_store = open_store
        self._conclude = conclude
        self._rank = hub.identity.rank or 0
        self._world_size = hub.identity.world_size or 1
        self._store = store
        self._answered = 0
        self._posted_until = 0.0
        self._awaiting_until = 0.0
        self._wanted = self._posted = self._stopping = False
        self.period = check_period(self._world_size)
        self.last_contact = time.monotonic()
        self.lost = self.foreign = False
        self.on_tick: Callable[[], object] = lambda: None
        self._guard = Guard("the exchange between ranks", "each rank reports a stall alone")
        self._worker = Worker(self.period, self._tick, self._guard)

    @property
    def usable(self) -> bool:
        return self._guard.ok and not self.lost and not self.foreign

    @property
    def door(self) -> tuple[str, int, str, str] | None:
        """For C: the store's host and port, the key for this rank's state, and the key that says it was heard."""
        store = self._store
        if store is None or store.address is None or not self.usable:
            return None
        host, port, prefix = store.address
        return host, port, prefix + self._key("held", self._rank), prefix + self._key("heard", self._rank)

    def raise_alarm(self) -> None:
        self._wanted = True
        self._worker.wake()

    def claim(self, key: str) -> bool | None:
        """Whether no other rank has asked for that key before. None if the store does not say in time."""
        holder = self._ask(lambda store: store.swap(f"claim/{key}", "", str(self._rank)))
        return None if holder is None else holder == str(self._rank)

    def post(self, key: str, value: str) -> None:
        self._ask(lambda store: store.write(f"note/{self._hub.identity.attempt}/{key}", value))

    def fetch(self, key: str) -> str | None:
        return self._ask(lambda store: store.read(f"note/{self._hub.identity.attempt}/{key}"))

    def _ask(self, request: Callable[[Store], str | None]) -> str | None:
        """For another thread, which waits only so long."""
        answers: list[str | None] = []

        def ask() -> None:
            if self._store is not None and not self._stopping:
                answers.append(request(self._store))

        self._worker.call(lambda: self._while_connected(ask), time.monotonic() + CLAIM_PATIENCE)
        return answers[0] if answers else None

    def withdraw(self) -> None:
        self._wanted = False

    def stop(self, deadline: float) -> None:
        self._stopping = True
        self._worker.stop(deadline)
        if self._store is not None:
            self._store.let_go_if_closed()
        self._store, self._open_store = None, _no_store  # A FileStore removes its file with its last client.

    def _tick(self) -> None:
        self.on_tick()
        self._while_connected(self._attend)
        self.on_tick()

    def _attend(self) -> None:
        store = self._store = self._store or self._open_store()
        self._post_lease(store)
        if self._wanted or self._awaiting_until or self._may_be_awaited():
            self._check(store)

    def _while_connected(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OtherVersion as error:
            self.foreign = True
            warn_once(
                "versions", f"{error}; each reports a stall alone, and none aborts; install the same on all hosts"
            )
            self._worker.stop(0)
        except StoreGone:
            self.lost = True  # As it is at the end of every job. It matters only if this rank then stalls.
            self._worker.stop(0)

    def _may_be_awaited(self) -> bool:
        """Nobody can have been waiting long for a rank that has just finished a collective with everybody."""
        known_until = self._hub.rests_since or time.monotonic()
        return known_until - self._hub.activity.progress.in_step_with_all > min(2.0, self._observer.patience() / 2)

    def _check(self, store: Store) -> None:
        seen = store.swap("alarm", "", "[0,null,[null]]")
        self.last_contact = now = time.monotonic()
        number, _, outcome = loads(seen)
        if outcome is None and number != self._answered:
            self._answer(store, number)
            self._awaiting_until = now + 2 * (ANSWER_TIME + self.period) + SECOND_CHANCE
        elif self._awaiting_until and outcome is not None and number == self._answered:
            self._awaiting_until, self._wanted = 0.0, False
            self._conclude(Conclusion(Outcome(*outcome)))
        elif now > self._awaiting_until:  # No round is open, or its leader has died.
            self._awaiting_until = 0.0
            if self._wanted:
                opened = dumps([number + 1, self._rank, None])
                if store.swap("alarm", seen, opened) == opened:
                    self._lead(store, number + 1, opened)
                else:
                    self._worker.wake()

    def _answer(self, store: Store, number: int) -> None:
        self._answered = number
        state, stack = self._observer.state_and_stack()
        # In a large job nearly all ranks wait, and their stacks are the same.
        if state.waiting is None or self._world_size <= MAX_STACKS_OF_WAITERS:
            store.write(f"stack/{self._rank}", dumps([number, stack]))
        store.append(f"round/{number}/{self._rank // RANKS_PER_KEY}", state.encode() + "\n")
        store.add(f"round/{number}", 1)

    def _lead(self, store: Store, number: int, opened: str) -> None:
        self._answer(store, number)
        deadline = time.monotonic() + ANSWER_TIME + self.period
        while store.add(f"round/{number}", 0) < self._world_size and time.monotonic() < deadline:
            self.last_contact = time.monotonic()
            if self._stopping:
                return
            time.sleep(0.05)
        states = self._answers(store, number)
        held = self._held_states(store, self._silent(states))
        if held is not None:
            states = self._answers(store, number)
            silent = self._silent(states)
            states += [state for state in held if state.rank in silent]
        for shard in self._shards():
            store.delete(f"round/{number}/{shard}")
        store.delete(f"round/{number}")
        leases = self._posted_leases(store, self._silent(states))
        result = judge(states, self._world_size, self._hub.config.stall_timeout, leases)
        for state in states if isinstance(result, Verdict) and result.kind not in names.NOTICES else ():
            if state.holds_gil:
                store.write(self._key("heard", state.rank), "1")
        verdict = result if isinstance(result, Verdict) else None
        example = verdict and (verdict.culprit or (None if verdict.culprits else verdict.waiter))
        stack_round, stack = loads((example and store.read(f"stack/{example.rank}")) or "[0,null]")
        outcome = Outcome.of(result)
        store.swap("alarm", opened, dumps([number, self._rank, outcome]))
        self._wanted = False
        self._conclude(Conclusion(outcome, verdict, stack if stack_round == number else None))

    def _shards(self) -> range:
        return range((self._world_size - 1) // RANKS_PER_KEY + 1)

    def _answers(self, store: Store, number: int) -> list[RankState]:
        states: list[RankState] = []
        for shard in self._shards():
            states += map(RankState.decode, (store.read(f"round/{number}/{shard}") or "").splitlines())
            self.last_contact = time.monotonic()
        return states

    def _silent(self, states: list[RankState]) -> list[int]:
        return sorted(set(range(self._world_size)).difference(state.rank for state in states))

    def _held_states(self, store: Store, silent: list[int]) -> list[RankState] | None:
        """What C posts for the silent ranks that are short of the GIL. None if it never has for any of them.

        A post is fresh if it changes. If it does not, the rank may just have got the GIL back, and gets time to answer.
        """
        before = {rank: text for rank in silent[:MAX_POSTED_LEASES] if (text := store.read(self._key("held", rank)))}
        if not before:
            return None
        fresh: dict[int, str] = {}
        deadline = time.monotonic() + SECOND_CHANCE + self.period
        while len(fresh) < len(before) and time.monotonic() < deadline and not self._stopping:
            time.sleep(0.1)
            now = {rank: store.read(self._key("held", rank)) for rank in before}
            fresh = {rank: text for rank, text in now.items() if text and text != before[rank]}
            self.last_contact = time.monotonic()
        limit = self._hub.config.busy_timeouts * self._hub.config.stall_timeout
        states = (RankState.decode(text.partition("\n")[0]) for text in fresh.values())
        return [state._replace(unproven=state.unproven and state.quiet < limit) for state in states]

    def post_lease_now(self) -> None:
        """On the job's thread, where C cannot reach the store. The lease's holder may never let go of the GIL."""
        if not self._posted and self.usable and self._store is not None:
            store = self._store
            self._worker.call(
                lambda: self._while_connected(lambda: self._post_lease(store, at_once=True)), time.monotonic() + 0.2
            )

    def _post_lease(self, store: Store, at_once: bool = False) -> None:
        """A compile can hold the GIL for a long time. The rank is then silent, and this speaks for it."""
        lease = self._observer.lease()
        lasting = lease is not None and lease.seconds - lease.remaining > min(5.0, self._observer.patience() / 4)
        long = lease is not None and (at_once or lasting or self._posted)
        if (
            lease is not None
            and long
            and (not self._posted or abs(time.monotonic() + lease.remaining - self._posted_until) > 1)
        ):
            self._posted_until = time.monotonic() + lease.remaining
            store.write(self._key("lease", self._rank), dumps([time.time(), lease._replace(shares=())]))
        elif self._posted and not long:
            store.delete(self._key("lease", self._rank))
        self._posted = long

    def _posted_leases(self, store: Store, silent: list[int]) -> dict[int, LeaseState]:
        leases = {}
        for rank in silent[:MAX_POSTED_LEASES]:
            if text := store.read(self._key("lease", rank)):
                posted, fields = loads(text)
                lease = LeaseState(*fields)
                leases[rank] = lease._replace(remaining=lease.remaining - (time.time() - posted))
        return leases

    def _key(self, kind: str, rank: int) -> str:
        return f"{kind}/{self._hub.identity.attempt}/{rank}"


def _no_store() -> Store:
    raise StoreGone("the job has let go of its store")
