"""Who is holding up the job: pure functions of the ranks' states.

A rank that does not answer is silent: it is stopped, dead, or not started. If the store is dead or frozen, each
waiting rank judges alone, and names rank 0 if that hosts the store. Ranks with different releases of the plugin
judge alone too, and none of them aborts. Ranks that wait for one that makes progress get no verdict until half of
their group's timeout has passed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from otel_torch._base import wording
from otel_torch._schema.names import NOTICES, Doing, Pattern, StallKind
from otel_torch._stall import mismatch, new_groups, phrases, proof
from otel_torch._stall.chain import Blockage, blockages
from otel_torch._stall.state import IDLE, AllClear, LeaseState, RankState, Verdict, from_runs, nearly

ANSWERS_APART = 8.0
MAX_PLACES = 4


def is_troubled(state: RankState, timeout: float) -> bool:
    """Whether this rank has waited long enough to ask the others."""
    long_wait = state.wait is not None and min(state.wait.seconds, state.quiet) >= timeout
    if state.lease is not None:
        # A compile lease allows for work, and waiting for a cache lock is not that.
        return state.lease.remaining <= 0 or (long_wait and state.lease.compile_id is not None)
    if state.waiting and min(state.waiting.seconds, state.quiet) >= min(timeout, state.waiting.half_timeout):
        return True
    return long_wait or ((state.expects_progress or state.exiting) and state.quiet >= timeout)


def judge(
    states: Sequence[RankState], world_size: int, timeout: float, posted: Mapping[int, LeaseState] | None = None
) -> Verdict | AllClear:
    """`states` are the ranks that answered. `posted` are leases that silent ranks announced beforehand."""
    return _Job(states, world_size, timeout, posted or {}).judge()


def judge_alone(state: RankState, distributed: bool, silent_host: bool, store_lost: bool, timeout: float) -> Verdict:
    """What a troubled rank knows when it cannot ask the others."""
    verdict = _alone(state, distributed, silent_host, store_lost, timeout)
    if state.raised and not state.busy:
        summary = _raised(state, f"rank {state.rank}" if distributed else "this process")
        me = [state.rank] if distributed else []
        verdict = verdict._replace(summary=summary, culprits=me, waiters=(), culprit=state, pattern=Pattern.RAISED)
        verdict = verdict._replace(place=state.raised.place)
    elif state.rendezvous and state.wait:
        verdict = verdict._replace(pattern=Pattern.NETWORK)
    return proof.tempered(verdict, [state] if verdict.culprit else [], [state], timeout)


def _alone(state: RankState, distributed: bool, silent_host: bool, store_lost: bool, timeout: float) -> Verdict:
    who = f"rank {state.rank}" if distributed else "this process"
    note = ""
    if distributed and not state.exiting:
        note = (
            "; rank 0, which hosts the store, does not answer" if silent_host else "; the other ranks cannot be asked"
        )
    host = [0] if silent_host else []
    me = [state.rank] if distributed else []
    # Without a store from the start, the others may well be compiling.
    fatal = store_lost or not distributed
    if state.lease and state.lease.remaining <= 0:
        return _lease_expired(state, who, timeout)._replace(culprits=me)
    if state.waiting:
        summary = f"{who} waits in {phrases.collective(state)}{note}"
        return Verdict(
            kind=StallKind.MISSING_RANKS,
            summary=summary,
            seconds=state.waiting.seconds,
            fatal=fatal,
            culprits=host,
            waiters=me,
            silent=host,
            waiter=state,
        )
    if state.wait:
        summary = f"{who} is waiting in {state.wait.name} at {phrases.place(state)}{note}"
        culprit = None if silent_host else state
        return Verdict(
            kind=StallKind.OPEN_WAIT,
            summary=summary,
            seconds=state.wait.seconds,
            fatal=fatal and not state.lease,
            culprits=host,
            waiters=me,
            silent=host,
            culprit=culprit,
            waiter=state,
        )
    summary = f"{who} makes no progress: it is {phrases.doing(state)}{note}"
    return Verdict(
        StallKind.NO_PROGRESS, summary, seconds=state.quiet, fatal=fatal, culprits=me, silent=host, culprit=state
    )


def _raised(state: RankState, who: str) -> str:
    assert state.raised is not None
    headline, place = state.raised
    return f"{who} has raised {headline} at {phrases.place(place)}, and is now {phrases.doing(state)}"


def _lease_expired(state: RankState, who: str, timeout: float) -> Verdict:
    lease = state.lease
    assert lease is not None
    summary = (
        f"{who} has run out of its {phrases.lease_name(lease)} of {wording.seconds(lease.seconds)}: "
        f"it is {phrases.doing(state)}{phrases.shares(lease)}"
    )
    stuck = state.quiet >= nearly(min(timeout, lease.seconds))
    return Verdict(
        StallKind.LEASE_EXPIRED,
        summary,
        seconds=lease.seconds - lease.remaining,
        fatal=stuck,
        culprits=[state.rank],
        culprit=state,
    )


def _unsettled(ages: list[float], patience: float) -> AllClear | None:
    """Ranks answer at different moments. If one has only just moved, the others' answers may be out of date."""
    missing = min(nearly(patience), ANSWERS_APART) - min(ages)
    return AllClear(missing) if missing > 0 else None


class _Job:
    def __init__(
        self, states: Sequence[RankState], world_size: int, timeout: float, posted: Mapping[int, LeaseState]
    ) -> None:
        self._states = {state.rank: state for state in sorted(states, key=lambda state: state.rank)}
        self._silent = [rank for rank in range(world_size) if rank not in self._states]
        self._timeout = timeout
        self._leases = {rank: lease for rank, lease in posted.items() if rank not in self._states}
        self._leases.update((state.rank, state.lease) for state in self._states.values() if state.lease)
        # A busy rank is often inside some collective. That is not waiting.
        brief = min(1.0, timeout / 4)
        self._waiters = [s for s in self._states.values() if s.waiting and max(s.waiting.seconds, s.quiet) >= brief]
        self._long_waits = [
            state
            for state in self._states.values()
            if state.wait and min(state.wait.seconds, state.quiet) >= nearly(timeout)
        ]

    def judge(self) -> Verdict | AllClear:
        verdict = self._expired() or self._locked_out() or self._among_ranks()
        if isinstance(verdict, AllClear):
            return verdict
        verdict = self._with_raised(verdict)
        culprits = [self._states[rank] for rank in verdict.culprits if rank in self._states]
        first = self._states.get(verdict.culprits[0]) if verdict.culprits else None
        unheard = sorted(set(self._silent).difference(verdict.culprits))
        summary = verdict.summary + (f"; {phrases.ranks(unheard, 'is', 'are')} silent" if unheard else "")
        silent = sorted([*self._silent, *(state.rank for state in self._states.values() if state.holds_gil)])
        others = [state for state in culprits if state is not first][:MAX_PLACES]
        verdict = verdict._replace(summary=summary, silent=silent, culprit=first, others=others)
        if any(lease.remaining > 0 for lease in self._leases.values()):
            verdict = verdict._replace(fatal=False)
        return proof.tempered(verdict, culprits, list(self._states.values()), self._timeout)

    def _with_raised(self, verdict: Verdict) -> Verdict:
        """A rank that has raised, and hangs in `finally` or `except`, is why the others wait, whatever it waits for."""
        involved = {*verdict.culprits, *verdict.waiters}
        raised = [
            state for state in self._states.values() if state.raised and state.rank in involved and not state.busy
        ]
        if not raised or verdict.kind in NOTICES:
            return verdict
        ranks = [state.rank for state in raised]
        summary = _raised(raised[0], f"rank {ranks[0]}") + (
            f"; so {phrases.ranks(ranks[1:], 'has', 'have')}" if ranks[1:] else ""
        )
        waiters = sorted(set(verdict.waiters).difference(ranks))
        place = raised[0].raised.place if raised[0].raised else None
        return self._with_waiters(
            verdict._replace(summary=summary, culprits=ranks, waiters=waiters, pattern=Pattern.RAISED, place=place)
        )

    def _expired(self) -> Verdict | None:
        expired = [state for state in self._states.values() if state.lease and state.lease.remaining <= 0]
        if not expired:
            return None
        culprits = [state.rank for state in expired]
        verdict = _lease_expired(expired[0], f"rank {culprits[0]}", self._timeout)
        also = f"; so {phrases.ranks(culprits[1:], 'has', 'have')}" if culprits[1:] else ""
        return self._with_waiters(verdict._replace(culprits=culprits, summary=verdict.summary + also))

    def _locked_out(self) -> Verdict | None:
        """A compile that waits for a lock or a cache. Another process may be compiling, so it is not fatal."""
        locked = [state for state in self._long_waits if state.lease and state.lease.compile_id is not None]
        return self._own_wait(locked, fatal=False) if locked else None

    def _among_ranks(self) -> Verdict | AllClear:
        """Calls of `new_group` that differ explain any stall of those ranks, also if one has waited a little less."""
        found = self._collectives() or self._open_waits() or self._idle()
        stuck = {*found.culprits, *found.waiters} if isinstance(found, Verdict) and found.fatal else set()
        troubled = [each for each in self._states.values() if each.rank in stuck or is_troubled(each, self._timeout)]
        return new_groups.disagreement(troubled, self._states) or found

    def _collectives(self) -> Verdict | AllClear | None:
        found = blockages(self._waiters, self._states)
        if not found:
            return None
        waiters = [state.rank for state in self._waiters]
        seconds = max(state.waiting.seconds for state in self._waiters if state.waiting)
        if disagreeing := next((each for each in found if len(each.calls) > 1), None):
            return mismatch.in_one_group(disagreeing, self._states, waiters, seconds)
        missing = {rank for each in found for rank in each.missing}
        if roots := sorted(missing.difference(waiters)):
            return self._missing(found, roots, waiters, seconds)
        first = found[0]
        members = {rank for each in found if each.waiter.waiting for rank in from_runs(each.waiter.waiting.members)}
        states = [self._states[rank] for rank in members if rank in self._states]
        patience = min(self._timeout, *(state.waiting.half_timeout for state in self._waiters if state.waiting))
        if unsettled := _unsettled(
            [min(s.quiet, s.waiting.seconds if s.waiting else s.quiet) for s in states], patience
        ):
            return unsettled
        if missing:
            return mismatch.in_a_circle(found, waiters, seconds)
        if not any(is_troubled(state, self._timeout) for state in self._waiters):
            return AllClear(self._timeout / 4)
        if behind := [state.rank for state in states if state.device]:
            summary = (
                f"every rank has joined {phrases.collective(first.waiter)}, but {phrases.ranks(behind, 'is', 'are')}"
            )
            rest = sorted(set(waiters).difference(behind))
            summary += f" {self._state_of(min(behind))}"
            return Verdict(
                StallKind.DEVICE,
                summary,
                seconds,
                fatal=True,
                culprits=sorted(behind),
                waiters=rest,
                waiter=first.waiter,
            )
        if of_tags := mismatch.of_tags(self._states, waiters, seconds):
            return of_tags
        summary = f"{phrases.ranks(first.waiters, 'waits', 'wait')} in {phrases.collective(first.waiter)}"
        summary += "; every rank has joined, so suspect the network or a device"
        return Verdict(
            StallKind.NO_PROGRESS,
            summary,
            seconds,
            fatal=True,
            waiters=waiters,
            waiter=first.waiter,
            pattern=Pattern.NETWORK,
        )

    def _missing(
        self, found: list[Blockage], roots: list[int], waiters: list[int], seconds: float
    ) -> Verdict | AllClear:
        waits = [state.waiting for state in self._waiters if state.waiting]
        patience = min(self._timeout, *(wait.half_timeout for wait in waits))
        # The group's own timeout will kill the job even if the missing rank is busy with something useful.
        overdue = any(wait.seconds >= wait.half_timeout for wait in waits)
        blame = self._blame(StallKind.MISSING_RANKS, roots, patience, overdue, "has not joined", "have not joined")
        if isinstance(blame, AllClear):
            return blame
        # The culprit may be missing from several groups. The end of the chain is where no waiter is missing too.
        waiting = set(waiters)
        direct = min(
            (e for e in found if blame.culprits[0] in e.missing), key=lambda e: len(waiting.intersection(e.missing))
        )
        summary = (
            f"{phrases.ranks(direct.waiters, 'waits', 'wait')} in {phrases.collective(direct.waiter)}; {blame.summary}"
        )
        if behind := sorted(set(waiters).difference(direct.waiters)):
            summary += (
                f"; {phrases.ranks(behind, 'waits', 'wait')} in turn, in {phrases.collective(self._states[behind[0]])}"
            )
        return blame._replace(summary=summary, seconds=seconds, waiters=waiters, waiter=direct.waiter)

    def _open_waits(self) -> Verdict | AllClear | None:
        unleased = [state for state in self._long_waits if not state.lease]
        if own := [state for state in unleased if state.wait and not state.wait.on_store]:
            return self._own_wait(own, fatal=True)
        if not unleased or unleased[0].wait is None:
            return None
        first, wait = unleased[0], unleased[0].wait
        waiters = [state.rank for state in self._states.values() if state.wait and state.wait.on_store]
        summary = f"{phrases.ranks(waiters, 'waits', 'wait')} in {wait.name} at {phrases.place(first)}"
        others = sorted({*self._states, *self._silent}.difference(waiters))
        if not others:
            ages = [min(state.quiet, state.wait.seconds) for state in self._states.values() if state.wait]
            if unsettled := _unsettled(ages, self._timeout):
                return unsettled
            return Verdict(
                StallKind.OPEN_WAIT,
                summary,
                wait.seconds,
                fatal=True,
                waiters=waiters,
                waiter=first,
                pattern=Pattern.NETWORK if first.rendezvous else None,
            )
        what = "reached the rendezvous" if first.rendezvous else "come to the store"
        blame = self._blame(StallKind.OPEN_WAIT, others, self._timeout, False, f"has not {what}", f"have not {what}")
        if isinstance(blame, AllClear):
            return blame
        return blame._replace(
            summary=f"{summary}; {blame.summary}", seconds=wait.seconds, waiters=waiters, waiter=first
        )

    def _own_wait(self, states: list[RankState], fatal: bool) -> Verdict:
        culprits, wait = [state.rank for state in states], states[0].wait
        assert wait is not None
        summary = f"{phrases.ranks(culprits, 'is', 'are')} waiting in {wait.name} at {phrases.place(states[0])}"
        return self._with_waiters(
            Verdict(StallKind.OPEN_WAIT, summary, wait.seconds, fatal=fatal, culprits=culprits, waiter=states[0])
        )

    def _idle(self) -> Verdict | AllClear:
        """Nobody waits for anybody. It is a stall only if no rank has anything useful to do."""
        states = list(self._states.values())
        quiet = min((state.quiet for state in states), default=0.0)
        if any(lease.remaining > 0 for lease in self._leases.values()):
            return AllClear(self._timeout / 2)
        if quiet < nearly(self._timeout) or not any(state.expects_progress for state in states):
            return AllClear(self._timeout - quiet if quiet < self._timeout else self._timeout)
        if busy := [state.rank for state in states if state.busy and state.busy != IDLE]:
            summary = f"no rank makes progress; {phrases.ranks(busy, 'is', 'are')} {self._state_of(busy[0])}"
            return Verdict(StallKind.BUSY, summary, quiet, fatal=False, culprits=busy)
        alike: dict[str, list[int]] = defaultdict(list)
        for state in states:
            alike[phrases.doing(state)].append(state.rank)
        largest = max(map(len, alike.values()))
        odd = [s.rank for s in states if s.activity == Doing.DATALOADER or s.holds_gil or s.device]
        # A silent rank may simply have finished. It is to blame only if somebody may be waiting for it.
        odd = odd or (self._silent if any(state.activity == Doing.COLLECTIVE for state in states) else [])
        odd = (
            odd
            or sorted(rank for ranks in alike.values() if len(ranks) < largest for rank in ranks)
            or list(self._states)
        )
        if odd[0] not in self._states:
            alike[self._state_of(odd[0])] = odd
        odd_first = sorted(alike.items(), key=lambda pair: (pair[1][0] not in odd, len(pair[1]), pair[1][0]))
        parts = [f"{phrases.ranks(ranks, 'is', 'are')} {doing}" for doing, ranks in odd_first[:MAX_PLACES]]
        if rest := [rank for _, ranks in odd_first[MAX_PLACES:] for rank in ranks]:
            parts.append(f"{phrases.ranks(rest, 'is', 'are')} elsewhere")
        return Verdict(
            StallKind.NO_PROGRESS, f"no rank makes progress; {'; '.join(parts)}", quiet, fatal=True, culprits=odd
        )

    def _blame(
        self, kind: str, ranks: list[int], patience: float, overdue: bool, singular: str, plural: str
    ) -> Verdict | AllClear:
        """Pick, from the ranks that others wait for, those that have no excuse."""
        leased = [rank for rank in ranks if rank in self._leases and self._leases[rank].remaining > 0]
        rest = sorted(set(ranks).difference(leased))
        quiet = {rank: self._states[rank].quiet if rank in self._states else float("inf") for rank in rest}
        late = [rank for rank in rest if quiet[rank] >= nearly(patience)]
        busy = [rank for rank in late if rank in self._states and self._states[rank].busy]
        stuck = sorted(set(late).difference(busy))
        if not (late or leased or overdue):
            return AllClear(patience - max(quiet.values()))
        culprits = stuck or leased or busy or rest
        first = culprits[0]
        who = "it" if len(culprits) == 1 else f"rank {first}"
        summary = f"{phrases.ranks(culprits, singular, plural)}: {who} is {self._state_of(first)}"
        if stuck:
            return Verdict(kind, summary, seconds=0, fatal=True, culprits=culprits)
        if leased:
            lease = self._leases[first]
            summary += f", under a {phrases.lease_name(lease)} with {wording.seconds(lease.remaining)} left"
            return Verdict(StallKind.COMPILING, summary, seconds=0, fatal=False, culprits=culprits)
        if busy:
            return Verdict(StallKind.BUSY, summary, seconds=0, fatal=False, culprits=culprits)
        summary += ", and making progress, but half of the group's timeout has passed"
        return Verdict(kind, summary, seconds=0, fatal=False, culprits=culprits)

    def _state_of(self, rank: int) -> str:
        state = self._states.get(rank)
        return phrases.doing(state) if state else "silent (stopped, dead, not started, or holding the GIL)"

    def _with_waiters(self, verdict: Verdict) -> Verdict:
        culprits = set(verdict.culprits)
        waiters = [state for state in self._waiters if state.rank not in culprits]
        if not waiters:
            return verdict
        ranks = [state.rank for state in waiters]
        summary = f"{verdict.summary}; {phrases.ranks(ranks, 'waits', 'wait')} in {phrases.collective(waiters[0])}"
        return verdict._replace(summary=summary, waiters=ranks, waiter=waiters[0])
