"""Who is holding up the job: pure functions of the ranks' states."""

from collections import Counter
from collections.abc import Mapping, Sequence

from otel_torch._stall import wording
from otel_torch._stall.chain import Blockage, blockages
from otel_torch._stall.state import AllClear, LeaseState, RankState, Verdict, from_runs

NOTICE = "compiling"
ANSWERS_APART = 8.0


def is_troubled(state: RankState, timeout: float) -> bool:
    """Whether this rank has waited long enough to ask the others."""
    long_wait = state.wait is not None and min(state.wait.seconds, state.quiet) >= timeout
    if state.lease is not None:
        # A compile lease allows for work, and waiting for a cache lock is not that.
        return state.lease.remaining <= 0 or (long_wait and state.lease.compile_id is not None)
    if state.waiting and min(state.waiting.seconds, state.quiet) >= min(timeout, state.waiting.half_timeout):
        return True
    return long_wait or (state.expects_progress and state.quiet >= timeout)


def judge(
    states: Sequence[RankState], world_size: int, timeout: float, posted: Mapping[int, LeaseState] | None = None
) -> Verdict | AllClear:
    """`states` are the ranks that answered. `posted` are leases that silent ranks announced beforehand."""
    return _Job(states, world_size, timeout, posted or {}).judge()


def judge_alone(state: RankState, distributed: bool, silent_host: bool, store_lost: bool, timeout: float) -> Verdict:
    """What a troubled rank knows when it cannot ask the others."""
    who = f"rank {state.rank}" if distributed else "this process"
    note = ""
    if distributed:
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
        summary = f"{who} waits in {wording.collective(state)}{note}"
        return Verdict("missing_ranks", summary, state.waiting.seconds, fatal, host, me, host, None, state)
    if state.wait:
        summary = f"{who} is waiting in {state.wait.name} at {wording.place(state)}{note}"
        culprit = None if silent_host else state
        return Verdict(
            "open_wait", summary, state.wait.seconds, fatal and not state.lease, host, me, host, culprit, state
        )
    summary = f"{who} makes no progress: it is {wording.doing(state)}{note}"
    return Verdict("no_progress", summary, state.quiet, fatal, me, (), host, state)


def _lease_expired(state: RankState, who: str, timeout: float) -> Verdict:
    lease = state.lease
    assert lease is not None
    summary = (
        f"{who} has run out of its {wording.lease_name(lease)} of {wording.seconds(lease.seconds)}: "
        f"it is {wording.doing(state)}{wording.shares(lease)}"
    )
    stuck = state.quiet >= _nearly(min(timeout, lease.seconds))
    return Verdict("lease_expired", summary, lease.seconds - lease.remaining, stuck, [state.rank], culprit=state)


def _nearly(limit: float) -> float:
    """Ranks that stop together do not make their last progress at quite the same moment."""
    return limit - min(0.5, limit / 4)


def _unsettled(ages: list[float], patience: float) -> AllClear | None:
    """Ranks answer at different moments. If one has only just moved, the others' answers may be out of date."""
    missing = min(_nearly(patience), ANSWERS_APART) - min(ages)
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
            if state.wait and min(state.wait.seconds, state.quiet) >= _nearly(timeout)
        ]

    def judge(self) -> Verdict | AllClear:
        verdict = self._expired() or self._locked_out() or self._collectives() or self._open_waits() or self._idle()
        if isinstance(verdict, AllClear):
            return verdict
        culprit = self._states.get(verdict.culprits[0]) if verdict.culprits else None
        others = sorted(set(self._silent).difference(verdict.culprits))
        summary = verdict.summary + (f"; {wording.ranks(others, 'is', 'are')} silent" if others else "")
        return verdict._replace(summary=summary, silent=self._silent, culprit=culprit)

    def _expired(self) -> Verdict | None:
        expired = [state for state in self._states.values() if state.lease and state.lease.remaining <= 0]
        if not expired:
            return None
        culprits = [state.rank for state in expired]
        verdict = _lease_expired(expired[0], f"rank {culprits[0]}", self._timeout)
        also = f"; so {wording.ranks(culprits[1:], 'has', 'have')}" if culprits[1:] else ""
        return self._with_waiters(verdict._replace(culprits=culprits, summary=verdict.summary + also))

    def _locked_out(self) -> Verdict | None:
        """A compile that waits for a lock or a cache. Another process may be compiling, so it is not fatal."""
        locked = [state for state in self._long_waits if state.lease and state.lease.compile_id is not None]
        return self._own_wait(locked, fatal=False) if locked else None

    def _collectives(self) -> Verdict | AllClear | None:
        found = blockages(self._waiters, self._states)
        if not found:
            return None
        waiters = [state.rank for state in self._waiters]
        seconds = max(state.waiting.seconds for state in self._waiters if state.waiting)
        if mismatch := next((each for each in found if len(each.calls) > 1), None):
            return self._mismatch(mismatch, waiters, seconds)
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
            parts = [
                f"{wording.ranks(e.waiters, 'waits', 'wait')} in {wording.collective(e.waiter)}" for e in found[:4]
            ]
            odd = min((each for each in reversed(found) if each.missing), key=lambda each: len(each.waiters))
            summary = f"the ranks wait for each other: {'; '.join(parts)}"
            rest = sorted(set(waiters).difference(odd.waiters))
            return Verdict("mismatch", summary, seconds, True, odd.waiters, rest, waiter=first.waiter)
        if not any(is_troubled(state, self._timeout) for state in self._waiters):
            return AllClear(self._timeout / 4)
        summary = f"{wording.ranks(first.waiters, 'waits', 'wait')} in {wording.collective(first.waiter)}"
        summary += "; every rank has joined, so suspect the network or a device"
        return Verdict("no_progress", summary, seconds, True, (), waiters, waiter=first.waiter)

    def _mismatch(self, blockage: Blockage, waiters: list[int], seconds: float) -> Verdict:
        (_, usual), *odd_calls = blockage.calls
        odd = sorted(rank for _, ranks in odd_calls for rank in ranks)
        parts = [
            f"{wording.ranks(ranks, 'calls', 'call')} {wording.operation(issued)} "
            f"at {wording.place(self._states[ranks[0]])}"
            for issued, ranks in blockage.calls[:4]
        ]
        assert blockage.waiter.waiting is not None
        where = f"#{blockage.calls[0][0].seq} on {wording.group(blockage.waiter.waiting)}"
        waiter = next((self._states[rank] for rank in usual if self._states[rank].waiting), blockage.waiter)
        rest = sorted(set(waiters).difference(odd))
        return Verdict("mismatch", f"mismatch in {where}: {'; '.join(parts)}", seconds, True, odd, rest, waiter=waiter)

    def _missing(
        self, found: list[Blockage], roots: list[int], waiters: list[int], seconds: float
    ) -> Verdict | AllClear:
        waits = [state.waiting for state in self._waiters if state.waiting]
        patience = min(self._timeout, *(wait.half_timeout for wait in waits))
        # The group's own timeout will kill the job even if the missing rank is busy with something useful.
        overdue = any(wait.seconds >= wait.half_timeout for wait in waits)
        blame = self._blame("missing_ranks", roots, patience, overdue, "has not joined", "have not joined")
        if isinstance(blame, AllClear):
            return blame
        # The culprit may be missing from several groups. The end of the chain is where no waiter is missing too.
        waiting = set(waiters)
        direct = min(
            (e for e in found if blame.culprits[0] in e.missing), key=lambda e: len(waiting.intersection(e.missing))
        )
        summary = (
            f"{wording.ranks(direct.waiters, 'waits', 'wait')} in {wording.collective(direct.waiter)}; {blame.summary}"
        )
        if behind := sorted(set(waiters).difference(direct.waiters)):
            summary += (
                f"; {wording.ranks(behind, 'waits', 'wait')} in turn, in {wording.collective(self._states[behind[0]])}"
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
        summary = f"{wording.ranks(waiters, 'waits', 'wait')} in {wait.name} at {wording.place(first)}"
        others = sorted({*self._states, *self._silent}.difference(waiters))
        if not others:
            ages = [min(state.quiet, state.wait.seconds) for state in self._states.values() if state.wait]
            if unsettled := _unsettled(ages, self._timeout):
                return unsettled
            return Verdict("open_wait", summary, wait.seconds, True, (), waiters, waiter=first)
        what = "reached the rendezvous" if first.rendezvous else "come to the store"
        blame = self._blame("open_wait", others, self._timeout, False, f"has not {what}", f"have not {what}")
        if isinstance(blame, AllClear):
            return blame
        return blame._replace(
            summary=f"{summary}; {blame.summary}", seconds=wait.seconds, waiters=waiters, waiter=first
        )

    def _own_wait(self, states: list[RankState], fatal: bool) -> Verdict:
        culprits, wait = [state.rank for state in states], states[0].wait
        assert wait is not None
        summary = f"{wording.ranks(culprits, 'is', 'are')} waiting in {wait.name} at {wording.place(states[0])}"
        return self._with_waiters(Verdict("open_wait", summary, wait.seconds, fatal, culprits, waiter=states[0]))

    def _idle(self) -> Verdict | AllClear:
        """Nobody waits for anybody. It is a stall only if no rank has anything useful to do."""
        states = list(self._states.values())
        quiet = min((state.quiet for state in states), default=0.0)
        if any(lease.remaining > 0 for lease in self._leases.values()):
            return AllClear(self._timeout / 2)
        if quiet < _nearly(self._timeout) or not any(state.expects_progress for state in states):
            return AllClear(self._timeout - quiet if quiet < self._timeout else self._timeout)
        places = Counter((state.file, state.line) for state in states)
        usual = places.most_common(1)[0][0]
        odd = [s.rank for s in states if s.activity == "dataloader"]
        # A silent rank may simply have finished. It is to blame only if somebody may be waiting for it.
        odd = odd or (self._silent if any(state.activity == "collective" for state in states) else [])
        odd = odd or [s.rank for s in states if (s.file, s.line) != usual and places[usual] > 1] or list(self._states)
        summary = f"no rank makes progress; {wording.ranks(odd, 'is', 'are')} {self._state_of(odd[0])}"
        return Verdict("no_progress", summary, quiet, True, odd)

    def _blame(
        self, kind: str, ranks: list[int], patience: float, overdue: bool, singular: str, plural: str
    ) -> Verdict | AllClear:
        """Pick, from the ranks that others wait for, those that have no excuse."""
        leased = [rank for rank in ranks if rank in self._leases and self._leases[rank].remaining > 0]
        rest = sorted(set(ranks).difference(leased))
        quiet = {rank: self._states[rank].quiet if rank in self._states else float("inf") for rank in rest}
        stuck = [rank for rank in rest if quiet[rank] >= _nearly(patience)]
        culprits = stuck or leased or rest
        if not (stuck or leased or overdue):
            return AllClear(patience - max(quiet.values()))
        first = culprits[0]
        who = "it" if len(culprits) == 1 else f"rank {first}"
        summary = f"{wording.ranks(culprits, singular, plural)}: {who} is {self._state_of(first)}"
        if not stuck and leased:
            lease = self._leases[first]
            summary += f", under a {wording.lease_name(lease)} with {wording.seconds(lease.remaining)} left"
            return Verdict(NOTICE, summary, 0, False, culprits)
        if not stuck:
            summary += ", and making progress, but half of the group's timeout has passed"
        return Verdict(kind, summary, 0, bool(stuck), culprits)

    def _state_of(self, rank: int) -> str:
        state = self._states.get(rank)
        return wording.doing(state) if state else "silent (stopped, dead, not started, or holding the GIL)"

    def _with_waiters(self, verdict: Verdict) -> Verdict:
        culprits = set(verdict.culprits)
        waiters = [state for state in self._waiters if state.rank not in culprits]
        if not waiters:
            return verdict
        ranks = [state.rank for state in waiters]
        summary = f"{verdict.summary}; {wording.ranks(ranks, 'waits', 'wait')} in {wording.collective(waiters[0])}"
        return verdict._replace(summary=summary, waiters=ranks, waiter=waiters[0])
