"""Who is at fault when the ranks are all waiting, but not for the same thing.

The smaller side is at fault. Between two equal sides, it is the one that evaluates its model while the other does
not, or else the one that has left the pattern of their last 256 collectives. If those do not decide it, both are
named. Gloo aborts by itself on many mismatches of size, before there is a stall.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from otel_torch._schema.names import Op, Pattern, StallKind
from otel_torch._stall import phrases
from otel_torch._stall.chain import Blockage
from otel_torch._stall.state import Habit, Place, RankState, Verdict

MAX_SHOWN = 4
# A call that has followed the same call this often is part of the job's pattern.
HABIT = 2


class _Side(NamedTuple):
    """Ranks that wait in the same call."""

    ranks: list[int]
    example: RankState

    @property
    def habit(self) -> Habit:
        return self.example.waiting.habit if self.example.waiting else Habit()


def in_one_group(blockage: Blockage, states: Mapping[int, RankState], waiters: list[int], seconds: float) -> Verdict:
    sides = [
        _Side(ranks, next((states[rank] for rank in ranks if states[rank].waiting), states[ranks[0]]))
        for _, ranks in blockage.calls
    ]
    parts = [
        f"{phrases.ranks(ranks, 'calls', 'call')} {phrases.operation(issued)} at {phrases.place(states[ranks[0]])}"
        for issued, ranks in blockage.calls[:MAX_SHOWN]
    ]
    assert blockage.waiter.waiting is not None
    where = f"#{blockage.calls[0][0].seq} on {phrases.group(blockage.waiter.waiting)}"
    return _verdict(f"mismatch in {where}: {'; '.join(parts)}", sides, waiters, seconds, blockage.waiter)


def in_a_circle(found: Sequence[Blockage], waiters: list[int], seconds: float) -> Verdict:
    parts = [
        f"{phrases.ranks(e.waiters, 'waits', 'wait')} in {phrases.collective(e.waiter)}" for e in found[:MAX_SHOWN]
    ]
    sides = [_Side(each.waiters, each.waiter) for each in found if each.missing]
    verdict = _verdict(f"the ranks wait for each other: {'; '.join(parts)}", sides, waiters, seconds, found[0].waiter)
    calls = {side.example.waiting.issued.op for side in sides if side.example.waiting}
    pattern = Pattern.ALL_SEND if calls == {Op.SEND} else Pattern.ALL_RECEIVE if calls == {Op.RECV} else None
    return verdict._replace(pattern=pattern or verdict.pattern)


def of_tags(states: Mapping[int, RankState], waiters: list[int], seconds: float) -> Verdict | None:
    """A send and its recv have both been called, and pass each other by."""
    for sender in states.values():
        send = sender.waiting
        receiver = states.get(send.peer) if send and send.issued.op == Op.SEND and send.peer is not None else None
        recv = receiver.waiting if receiver else None
        if send and receiver and recv and None not in (send.tag, recv.tag) and send.tag != recv.tag:
            summary = (
                f"rank {sender.rank} sends with tag {send.tag} at {phrases.place(sender)}, and rank {receiver.rank} "
                f"receives with tag {recv.tag} at {phrases.place(receiver)}"
            )
            both = sorted((sender.rank, receiver.rank))
            rest = sorted(set(waiters).difference(both))
            return Verdict(
                StallKind.MISMATCH,
                summary,
                seconds,
                fatal=True,
                culprits=both,
                waiters=rest,
                waiter=sender,
                pattern=Pattern.TAGS,
            )
    return None


def _verdict(summary: str, sides: list[_Side], waiters: list[int], seconds: float, anyone: RankState) -> Verdict:
    """The largest side is right. Between equals, the earlier steps decide, which say nothing of an evaluation."""
    most = max(len(side.ranks) for side in sides)
    largest = [side for side in sides if len(side.ranks) == most]
    right, pattern = _by_history(largest) if len(largest) > 1 else (largest[0] if len(sides) > 1 else None, None)
    others = [side for side in sides if not side.example.evaluates]
    if len(sides) == 2 and len(others) == 1 and len(others[0].ranks) == most:
        right, pattern = others[0], Pattern.EVALUATES
    odd = sorted(rank for side in sides if side is not right for rank in side.ranks)
    if pattern == Pattern.EVALUATES:
        summary += f"; {phrases.ranks(odd, 'evaluates', 'evaluate')} without the others"
    elif len(largest) > 1:
        what = "a loop that the others go on with" if pattern else "the pattern of the earlier steps"
        summary += f"; {phrases.ranks(odd)} left {what}" if right else "; either may be at fault"
    waiter = right.example if right and right.example.waiting else anyone
    rest = sorted(set(waiters).difference(odd))
    loop = Place(waiter.file, waiter.line) if pattern == Pattern.LEFT_LOOP else None
    return Verdict(StallKind.MISMATCH, summary, seconds, True, odd, rest, waiter=waiter, pattern=pattern, place=loop)


def _by_history(sides: list[_Side]) -> tuple[_Side | None, str | None]:
    """The side that is right, if that shows, and the pattern of the other's fault."""
    commonest, *rest = sorted(sides, key=lambda side: -side.habit.times)
    usual = [side for side in sides if side.habit.familiar]
    if len(usual) == 1 and usual[0].habit.familiar >= HABIT:
        return usual[0], None
    if commonest.habit.familiar < HABIT or commonest.habit.times == rest[0].habit.times:
        return None, None
    # Both calls have come at such a point before. So the commoner is a loop's body, and the other follows the loop.
    if len(rest) == 1 and rest[0].habit.punctual:  # The loop has always ended here.
        return rest[0], None
    return commonest, Pattern.LEFT_LOOP
