"""Enforces the monthly spending caps across replicas.

A request reserves its highest expected cost, and then reads what all others have spent and reserved. Of two
concurrent requests at least one therefore sees the other, and only the last one admitted can exceed a cap.
"""

import asyncio
import itertools
import random
import secrets
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trimtab.errors import CallError, StoreError
from trimtab.store.database import Database
from trimtab.store.spending import AccountState, Balance, get_current_month, load_balance, save_account_states
from trimtab.store.writer import BatchedWrite, Writer
from trimtab.text.display import format_dollars

MAX_WAIT_SECONDS = 60  # for requests in flight to release their reservations
INITIAL_POLL_SECONDS = 0.1
MAX_POLL_SECONDS = 3


@dataclass(eq=False)
class Reservation:
    account: _Account
    dollars: float


@dataclass
class _Account:
    """What one owner has spent in one month through this process."""

    owner: str
    month: str
    id: str = field(default_factory=partial(secrets.token_hex, 8))
    spent_dollars: float = 0
    reservations: list[Reservation] = field(default_factory=list)  # oldest first
    other_accounts: Balance | None = None  # as last read from the store

    def get_balance(self, before: Reservation | None = None) -> Balance:
        """Return the total of all accounts, without the reservation `before` and the later ones of this account."""
        others = self.other_accounts or Balance()
        reservations = itertools.takewhile(lambda reservation: reservation is not before, self.reservations)
        reserved_dollars = sum(reservation.dollars for reservation in reservations)
        return Balance(self.spent_dollars + others.spent_dollars, reserved_dollars + others.reserved_dollars)

    def create_write(self) -> BatchedWrite:
        reserved_dollars = sum(reservation.dollars for reservation in self.reservations)
        state = AccountState(self.owner, self.month, self.id, self.spent_dollars, reserved_dollars, time.time())
        return BatchedWrite(save_account_states, [state])


class SpendingLedger:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer
        self._accounts: dict[str, _Account] = {}  # by owner
        self._settlement_tasks: set[asyncio.Task[None]] = set()

    def has_reached_cap(self, owner: str, cap: float | None) -> bool:
        """Return whether `owner` is known to have spent `cap` dollars. This does not read the store."""
        return cap is not None and self._get_account(owner).get_balance().spent_dollars >= cap

    def check_cap(self, owner: str, cap: float | None) -> None:
        """Raise `CallError` if `has_reached_cap`. No SDK retries its status, unlike a 429."""
        if self.has_reached_cap(owner, cap):
            spent = format_dollars(self._get_account(owner).get_balance().spent_dollars)
            message = (
                f"The owner `{owner}` has reached the monthly spending cap of {format_dollars(cap)} on this Trimtab "
                f"server, with {spent} spent. It resets on the 1st at 00:00 UTC. The operator can raise `spending_cap`."
            )
            raise CallError(402, "trimtab_spending_cap", message, {"x-should-retry": "false"})

    async def reserve_dollars(self, owner: str, dollars: float, cap: float | None) -> Reservation:
        """Wait until `owner` has spent and reserved less than `cap`, and reserve `dollars` for `settle_reservation`.

        Raise `CallError` if the cap has been reached, or after `MAX_WAIT_SECONDS`.
        """
        if cap is None:
            return Reservation(self._get_account(owner), 0)
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        poll_seconds = INITIAL_POLL_SECONDS
        while True:
            account = self._get_account(owner)
            if sum(account.get_balance()) < cap and (reservation := await self._try_reserve(account, dollars, cap)):
                return reservation
            self.check_cap(owner, cap)
            if time.monotonic() >= deadline:
                message = (
                    f"The calls that the owner `{owner}` has in flight may use up the monthly spending cap of "
                    f"{format_dollars(cap)}. Try again when they have ended."
                )
                raise CallError(429, "rate_limit_exceeded", message, {"Retry-After": "1"})
            await asyncio.sleep(random.uniform(0, poll_seconds))  # two replicas may have yielded to each other
            poll_seconds = min(2 * poll_seconds, MAX_POLL_SECONDS)
            await self._load_other_accounts(account)

    def settle_reservation(self, reservation: Reservation, cost: float) -> None:
        """Replace `reservation` with the `cost` of its request, in dollars."""
        account = reservation.account
        account.reservations = [other for other in account.reservations if other is not reservation]
        account.spent_dollars += cost
        if cost or reservation.dollars:
            self._writer.enqueue(account.create_write())

    def start_settlement(self, settlement: Coroutine[Any, Any, None]) -> None:
        """Run `settlement` in the background. `aclose` waits for it."""
        task = asyncio.create_task(settlement)
        self._settlement_tasks.add(task)
        task.add_done_callback(self._settlement_tasks.discard)

    async def aclose(self) -> None:
        if self._settlement_tasks:
            await asyncio.wait(self._settlement_tasks)

    def _get_account(self, owner: str) -> _Account:
        account, month = self._accounts.get(owner), get_current_month()
        if account is None or account.month != month:
            account = self._accounts[owner] = _Account(owner, month)
        return account

    async def _try_reserve(self, account: _Account, dollars: float, cap: float) -> Reservation | None:
        reservation = Reservation(account, dollars)
        account.reservations.append(reservation)
        is_admitted = False
        try:
            if self._database.is_shared:
                await self._writer.commit(account.create_write())
            await self._load_other_accounts(account)
            is_admitted = sum(account.get_balance(before=reservation)) < cap
        finally:
            if not is_admitted:
                self.settle_reservation(reservation, 0)
        return reservation if is_admitted else None

    async def _load_other_accounts(self, account: _Account) -> None:
        """While the store is unavailable, the spending that was last read from it applies."""
        query = partial(load_balance, owner=account.owner, month=account.month, excluded_account_id=account.id)
        try:
            account.other_accounts = await self._database.fetch(query)
        except StoreError as error:
            if account.other_accounts is None:
                message = f"Trimtab cannot reach its store to check the spending cap of the owner `{account.owner}`."
                raise CallError(503, "trimtab_store", message) from error
            account.other_accounts = Balance(account.other_accounts.spent_dollars)
